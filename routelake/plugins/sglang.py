"""SGLang's entry point. docs/sglang.md says how to turn it on."""

import os

VARIABLES = ("ROUTELAKE_RUN", "ROUTELAKE_LAKE", "ROUTELAKE_OPTIONS")


def register() -> None:
    if not any(map(os.environ.get, VARIABLES)):
        return
    try:
        from routelake.capture.engines.sglang.start import install

        install()
    except Exception as error:  # SGLang would log an Exception, and then serve without recording
        raise SystemExit(f"routelake: {error}") from None
