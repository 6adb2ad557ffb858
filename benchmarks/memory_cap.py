"""Trains LoRA, saves and resumes, with each rank's private memory capped below the model's size. It needs Linux.

torchrun --standalone --nproc-per-node 4 benchmarks/memory_cap.py
"""

import gc
import resource
import tempfile
import warnings
from contextlib import ExitStack

import peft
import torch
import transformers
from safetensors.torch import load_file

import anychip

CONFIG = transformers.LlamaConfig(
    vocab_size=4096, hidden_size=1024, intermediate_size=2816, num_hidden_layers=40, num_attention_heads=16
)
#: The cap, as a share of the fp32 model. Python and the libraries must fit under it too.
CAP = 0.75


def train(source, folder, resume=None):
    base = anychip.load_model(transformers.AutoModelForCausalLM, source, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (16, 8))]
    args = anychip.TrainingArguments(
        folder, fully_shard=True, per_device_train_batch_size=1, max_steps=2, save_steps=1, disable_tqdm=True
    )
    trainer = anychip.Trainer(model, args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    trainer.save_model()
    return load_file(f"{folder}/adapter_model.safetensors")


def fits_without_load_model(source):
    try:
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    except (RuntimeError, MemoryError):
        return False
    return True


def main():
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    group = anychip.Runtime().collectives
    with torch.device("meta"):
        model_bytes = 4 * transformers.LlamaForCausalLM(CONFIG).num_parameters()
    with ExitStack() as cleanup:
        folder = group.broadcast_object(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if group.rank == 0:
            transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(
                f"{folder}/base"
            )
        group.barrier()
        resource.setrlimit(resource.RLIMIT_DATA, (int(CAP * model_bytes), resource.RLIM_INFINITY))
        uninterrupted = train(f"{folder}/base", f"{folder}/first")
        gc.collect()
        resumed = train(f"{folder}/base", f"{folder}/second", f"{folder}/first/checkpoint-1")
        gc.collect()
        if group.rank == 0:
            print(
                f"{group.size} ranks, a model of {model_bytes / 1e9:.2f} GB, a cap of {CAP * model_bytes / 1e9:.2f} GB"
            )
            print("  The adapters have learnt:", all(t.any() for name, t in resumed.items() if "lora_B" in name))
            print("  The resumed run ends the same:", all(torch.equal(t, uninterrupted[n]) for n, t in resumed.items()))
            print("  from_pretrained fits:", fits_without_load_model(f"{folder}/base"))
        group.barrier()


if __name__ == "__main__":
    main()
