"""A tiny MoE and its tokenizer, saved as a user's model would be."""

import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import VOCAB_SIZE, tiny_model


def save_tiny_model(folder, family="qwen3_moe", **overrides):
    words = ["<pad>", "<eos>", "<bos>", "<unk>", *" .,?:", *string.ascii_letters, *string.digits][:VOCAB_SIZE]
    characters = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>", unk_token="<unk>")
    tokenizer.chat_template = "{% for message in messages %}Q:{{ message.content }}{% endfor %}A:"
    tokenizer.save_pretrained(folder)
    tiny_model(family, **overrides).save_pretrained(folder)
    return folder
