"""Capture inside vLLM. docs/vllm.md is its manual.

Three parts follow a request. `scheduler` sees its KV blocks, and lists what happens to them. `worker` replays that list
on the recorder, in order with the steps. `front_end` alone knows what the caller was given, since stop strings and
aborts cut a reply after the engine has run on: so a finished request's rows are held until its `Delivery` arrives.
"""
