"""One of two ranks that train over gloo: two_processes.py MODEL FOLDER"""

import pickle
import sys
from pathlib import Path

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
    seen = witness.sequences, trainer.state.log_history
    (folder / f"rank-{trainer.accelerator.process_index}.pickle").write_bytes(pickle.dumps(seen))
