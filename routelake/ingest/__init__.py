"""Routing from vLLM, SGLang and FastDeploy as they are: their replies and files in, and files back out."""
