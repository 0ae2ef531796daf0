"""What the plugins for vLLM and SGLang share: their options, a request's tags, the recording and its metrics."""
