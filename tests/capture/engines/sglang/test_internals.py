"""Says which private name has moved, from SGLang's source and without starting it."""

import ast
import functools
import re
import subprocess
from pathlib import Path

import pytest

from routelake.capture.engines.sglang import start
from tests.capture.engines.sglang.live import LIVE, PYTHON, environment

pytestmark = LIVE

OURS = "".join(path.read_text() for path in sorted((Path(start.__file__).parent / "internals").glob("*.py")))

# What the hooks read or replace. Their targets and imports are found in our source.
MEMBERS = {
    "runtime_context": "get_context get_exec get_serving get_disagg get_parallel get_observability override "
    "is_scheduler_io_rank process_model_config",
    "entrypoints.engine": "_attached tokenizer_manager loop",
    "entrypoints.http_server": "ORJSONRequest execute_warmups requests app",
    "managers.io_struct": "BaseReq ShutdownReq GenerateReqInput hook_custom_types tokenized_requests sock_send "
    "is_single batch_size parallel_sample_num input_embeds bootstrap_host session_params mm_inputs",
    "managers.tokenizer_manager": "_result_dispatcher _subprocess_watchdog auto_create_handle_loop event_loop "
    "rid_to_state send_to_scheduler wait_for_schedulers_to_exit",
    "managers.scheduler": "_request_dispatcher send_control_output tp_worker tree_cache req_to_token_pool "
    "is_hybrid_swa full_tokens_per_layer device_module forward_stream",
    "managers.req": "origin_input_ids output_ids output_ids_through_stop send_token_offset extend_end holds_kv "
    "req_pool_idx kv_committed_len cached_tokens retraction_count finished_reason to_finish return_logprob "
    "output_token_logprobs_val return_routed_experts multimodal_inputs bootstrap_host",
    "managers.req_types": "mm_items im_token_id video_token_id audio_token_id padding_values modality offsets hash",
    "managers.cache_controller": "write_queue load_queue host_indices device_indices mem_pool_host",
    "model_executor.model_runner": "decode_cuda_graph_runner runner_ids max_token_pool_size",
    "model_executor.runner.decode_cuda_graph_runner": "bs captured_req_width",
    "model_executor.forward_batch_info": "out_cache_loc input_ids positions mm_inputs global_num_tokens_cpu",
    "state_capturer.base": "device_cache buffer allocate_host_cache on_forward_end",
}


@pytest.fixture(scope="module")
def srt():
    where = "import importlib.util; print(importlib.util.find_spec('sglang').origin)"
    return Path(subprocess.check_output([PYTHON, "-c", where], text=True).strip()).parent / "srt"


@functools.cache
def names_defined_in(path):
    """Functions, classes, parameters, imports, variables and attributes; methods also as Class.method."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())) if path.exists() else ():
        if isinstance(getattr(node, "ctx", ast.Store()), ast.Store):
            names |= {getattr(node, field, None) for field in ("name", "arg", "id", "attr")}
        if isinstance(node, ast.ClassDef):
            names |= {f"{node.name}.{member.name}" for member in node.body if hasattr(member, "name")}
    return names


def test_every_private_name_is_where_the_plugin_expects_it(srt):
    wanted = [(module, name) for module, names in MEMBERS.items() for name in names.split()]
    hooks = re.findall(r'@(?:around|before)\(\s*"([a-z_.\d]+)\.([A-Z]\w+\.\w+|\w+)"', OURS)
    assert len(hooks) == len(re.findall("@around|@before", OURS))
    for module, names in re.findall(r"^from sglang\.srt\.(\S+) import (.+)", OURS, re.MULTILINE):
        wanted += [(module, name) for name in names.split(", ") if not (srt / module).is_dir()]
    moved = [
        f"sglang.srt.{module}: {name}"
        for module, name in wanted + hooks
        if name not in names_defined_in(srt / f"{module.replace('.', '/')}.py")
    ]
    assert not moved, f"update routelake/capture/engines/sglang/internals: SGLang no longer has {moved}"


def test_every_hash_that_stands_in_for_an_image_becomes_its_token(tmp_path):
    code = """
from array import array
from sglang.srt.managers.mm_utils import pad_mm_tokens
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from routelake.capture.engines.sglang.internals.scheduler import _media_tokens
image = MultimodalDataItem(modality=Modality.IMAGE, offsets=[(1, 9)])
image.set_identity(bytes(32))
media, prompt = MultimodalInputs(mm_items=[image], im_token_id=7), [3, *[7] * 9, 4]
padded, tokens = pad_mm_tokens(array("q", prompt), media), _media_tokens([media])
assert 7 not in padded and [tokens.get(each, each) for each in padded] == prompt, padded
"""
    subprocess.run([PYTHON, "-c", code], env=environment(tmp_path), check=True)


def test_every_refused_setting_still_exists(srt):
    known = set().union(*map(names_defined_in, [srt / "environ.py", *(srt / "arg_groups/fields").glob("*.py")]))
    asked = []
    start.check_settings(asked.append)
    assert not set(asked) - known
