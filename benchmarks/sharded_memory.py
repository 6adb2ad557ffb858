"""The fullest rank's private memory under full sharding, in units of the fp32 model. It needs Linux, and 6 GB of disk.

torchrun --standalone --nproc-per-node 4 benchmarks/sharded_memory.py
"""

import gc
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack

import psutil
import torch
import transformers

import anychip

CONFIG = transformers.LlamaConfig(
    vocab_size=4096, hidden_size=768, intermediate_size=2048, num_hidden_layers=22, num_attention_heads=12
)


class Peaks(transformers.TrainerCallback):
    """Samples the memory that no file backs, and keeps its peak in each phase of a run."""

    def __init__(self):
        self.process, self.phase, self.by_phase = psutil.Process(), None, {}
        self.before = self.private()
        threading.Thread(target=self.sample, daemon=True).start()

    def private(self):
        memory = self.process.memory_info()
        return memory.rss - memory.shared

    def sample(self):
        while True:
            if phase := self.phase:
                self.by_phase[phase] = max(self.by_phase.get(phase, 0), self.private() - self.before)
            time.sleep(0.005)

    def on_step_begin(self, args, state, control, **_):
        self.phase, self.step_began = "training", time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        self.step_seconds = time.perf_counter() - self.step_began
        self.phase = "a checkpoint" if control.should_save else self.phase


def train(source, folder, steps, callbacks, resume=None):
    model = anychip.load_model(transformers.AutoModelForCausalLM, source, dtype=torch.float32)
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (64, 16))]
    args = anychip.TrainingArguments(
        folder, fully_shard=True, per_device_train_batch_size=1, max_steps=steps, disable_tqdm=True
    )
    trainer = anychip.Trainer(model, args, train_dataset=rows, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    return trainer


def main():
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    group = anychip.Runtime().collectives
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory()) if group.rank == 0 else None
        folder = group.broadcast_object(folder)
        tiny = transformers.LlamaConfig(**{**CONFIG.to_dict(), "num_hidden_layers": 1, "vocab_size": 100})
        for name, config in {"tiny": tiny, "large": CONFIG}.items() if group.rank == 0 else ():
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(f"{folder}/{name}")
        group.barrier()
        train(f"{folder}/tiny", f"{folder}/warm-up", 1, [])  # So that imports are not counted.
        gc.collect()
        peaks = Peaks()
        peaks.phase = "up to the first step"
        trainer = train(f"{folder}/large", f"{folder}/run", 2, [peaks])
        peaks.phase = "save_model"
        trainer.save_model(f"{folder}/final")
        peaks.phase = trainer = None
        gc.collect()
        peaks.phase = "resuming"
        train(f"{folder}/large", f"{folder}/run", 3, [peaks], resume=True)
        everyone = group.all_gather_object(dict(peaks.by_phase))
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(CONFIG).num_parameters()
    if group.rank == 0:
        print(f"{group.size} ranks, {parameters / 1e6:.0f} million parameters, AdamW")
        for phase in everyone[0]:
            print(f"  {phase:<24}{max(each[phase] for each in everyone) / 4 / parameters:.2f}")
        print(f"The last step took {peaks.step_seconds:.1f} s.")


if __name__ == "__main__":
    main()
