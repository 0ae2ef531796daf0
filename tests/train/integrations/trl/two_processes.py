"""One of two ranks that train over gloo: two_processes.py MODEL FOLDER"""

import pickle
import sys
from pathlib import Path

import pytest

from routelake import RouteLakeError
from routelake.lake.write.writer import Writer
from tests.train.integrations.trl.jobs import Witness, make_trainer

if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    # Six rows a rank in groups of four, so that a group spans both.
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_iterations": 2}
    options |= {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    trainer = make_trainer(model, folder, **options)
    witness = Witness(trainer.model, trainer)
    trainer.train()
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    append = Writer.append
    Writer.append = lambda self, key, *args, **kwargs: key.endswith("-1#3") or append(self, key, *args, **kwargs)
    with pytest.raises(RouteLakeError) as stopped:
        make_trainer(model, folder / "lacking", settings={"timeout": 1}, **options).train()
    seen = witness.sequences, str(stopped.value)
    (folder / f"rank-{trainer.accelerator.process_index}.pickle").write_bytes(pickle.dumps(seen))
