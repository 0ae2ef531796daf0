"""Plain versions of the CPU kernels with which SGLang verifies a tree of drafts. They write to their arguments."""

import torch


def assign_extend_cache_locs_cpu(rows, table, starts, ends, out, width):
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    packed = torch.cat([table[row, start:end] for row, start, end in spans])
    out[: len(packed)] = packed


def assign_req_to_token_pool_cpu(rows, table, starts, ends, kv_slots, width):
    for row, start, part in zip(rows, starts, kv_slots.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(part)] = part


def fill_accept_out_cache_loc_cpu(accepted, kv_slots, out):
    if ((accepted[:, 1:] >= 0) & (accepted.diff() > 1)).any():
        print("accepted drafts move", flush=True)
    packed = kv_slots[accepted[accepted >= 0]]
    out[: len(packed)] = packed


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    """Only SGLang's warm-up comes here, under SGLANG_NATIVE_MOVE_KV_CACHE."""
    assert torch.equal(targets, sources)


def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, children, siblings, batch, size):
    from sglang.srt.speculative.ngram_worker import _derive_tree_links

    positions.copy_((mask.view(batch, size, size).sum(2) - 1 + lengths[:, None]).flatten())
    index.copy_(torch.arange(batch * size).view(batch, size))
    for out, links in zip((children, siblings), _derive_tree_links(mask.numpy(), batch, size), strict=True):
        out.copy_(links)


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    children, siblings = links["retrive_next_token"], links["retrive_next_sibling"]
    for request, tokens in enumerate(candidates):
        node, path = 0, []
        while node != -1:
            path.append(int(links["retrive_index"][request, node]))
            predicts[path[-1]] = wanted = target_predict.flatten()[path[-1]]
            node = children[request, node]
            while node != -1 and tokens[node] != wanted:
                node = siblings[request, node]
        accept_index[request, : len(path)] = torch.tensor(path)
        accept_token_num[request] = len(path) - 1


def attend_to_trees(backend_class):
    """The torch backend stores a tree's KV, but knows no mask for it."""
    extend, attend = backend_class.forward_extend, backend_class._run_sdpa_forward_extend

    def forward_extend(backend, q, k, v, layer, forward_batch, *more, **options):
        backend.tree = forward_batch.spec_info if forward_batch.forward_mode.is_target_verify() else None
        return extend(backend, q, k, v, layer, forward_batch, *more, **options)

    def run(backend, queries, out, keys, values, table, rows, lengths, *more, **options):
        if backend.tree is None:
            return attend(backend, queries, out, keys, values, table, rows, lengths, *more, **options)
        size = backend.tree.draft_token_num
        for at, mask in enumerate(backend.tree.custom_mask.view(-1, size, size)):
            here, kv_slots = slice(at * size, (at + 1) * size), table[rows[at], : lengths[at] + size]
            inputs = [each.transpose(0, 1)[None] for each in (queries[here], keys[kv_slots], values[kv_slots])]
            mask = torch.cat([mask.new_ones(size, lengths[at]), mask], 1)
            out[here] = torch.nn.functional.scaled_dot_product_attention(
                *inputs, mask, scale=options["scaling"], enable_gqa=True
            )[0].transpose(0, 1)
        return out

    backend_class.forward_extend, backend_class._run_sdpa_forward_extend = forward_extend, run
