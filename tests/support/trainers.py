"""Real trainer runs on the planted model. As a script: one rank of a distributed run."""

import json
import os
import sys
from pathlib import Path

import torch

from tests.support.models import Planted


def data():
    """Two batches an epoch on each process."""
    return [{"x": torch.ones(2)} for _ in range(2 * int(os.environ.get("WORLD_SIZE", 1)))]


def hugging_face(folder, callback, resume=None, **arguments):
    from transformers import Trainer, TrainingArguments

    defaults = {"num_train_epochs": 60, "save_strategy": "epoch", "report_to": []}
    args = TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        use_cpu=True,
        disable_tqdm=True,
        **defaults | arguments,
    )
    trainer = Trainer(Planted(), args, train_dataset=data(), callbacks=[callback])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def lightning(folder, callback, resume=None, **arguments):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Planted()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.head.parameters(), 0.01)

    trainer = pl.Trainer(
        accelerator="cpu",
        logger=pl.loggers.CSVLogger(folder),
        callbacks=[callback, pl.callbacks.ModelCheckpoint(save_top_k=-1)],
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 60} | arguments,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(data()), ckpt_path=resume)
    return trainer


def sharded_eigenvalues():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import specstop

    model = Planted()
    model.plant(30)
    wrapped = specstop.Monitor(torch.nn.parallel.DistributedDataParallel(model))
    wrapped.update(30)
    attention = model.encoder["layers"][0]["self_attn"]["v_proj"]
    fully_shard(attention, mesh=init_device_mesh("cpu", (2,)))
    assert attention.weight.to_local().shape == (32, 64)
    monitor = specstop.Monitor(model)
    monitor.update(30)
    assert wrapped.latest.fit == monitor.latest.fit
    return monitor.latest.eigenvalues.tolist()


def one_rank(framework, folder):
    if framework == "lightning":
        from specstop.live.lightning import SpecstopCallback

        callback = SpecstopCallback()
        steps = lightning(folder, callback, devices=2, strategy="ddp").global_step
    else:
        from specstop.live.transformers import SpecstopCallback

        callback = SpecstopCallback()
        steps = hugging_face(folder, callback, ddp_backend="gloo").state.global_step
    found = {
        "steps": steps,
        "position": callback.verdict.position,
        "solved": callback.monitor.latest is not None,
        "world": torch.distributed.get_world_size(),
        "sharded": sharded_eigenvalues(),
    }
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_rank(sys.argv[1], Path(sys.argv[2]))
