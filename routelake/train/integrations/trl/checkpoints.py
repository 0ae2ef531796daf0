"""Loading a checkpoint with its experts.

transformers saves many MoEs under the Hub's names, with a tensor for each expert. Its `Trainer` does not convert them
back as `from_pretrained` does: it warns of missing keys, and trains on with the experts that the model had before.

These methods are private. If a release renames them, ours are never called, so `internals.check` does not ask for them.
"""

from typing import Any

import trl
from transformers import PreTrainedModel


class WholeCheckpoints(trl.GRPOTrainer):  # type: ignore[misc]
    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._routelake_checkpoint = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._routelake_checkpoint = self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result.missing_keys, load_result.unexpected_keys
        if missing and unexpected and isinstance(self.model, PreTrainedModel) and not self.is_fsdp_enabled:
            load: Any = type(self.model).from_pretrained
            saved, found = load(self._routelake_checkpoint, dtype=self.model.dtype, output_loading_info=True)
            weights, absent = saved.state_dict(), sorted(found["missing_keys"])
            self.model.load_state_dict({name: weights[name] for name in missing if name not in absent}, strict=False)
            load_result = type(load_result)(absent, sorted(found["unexpected_keys"]))
        super()._issue_warnings_after_load(load_result)
