"""A script that knows nothing of anychip until it reports. `test_run.py` runs it."""

import copy
import inspect
import multiprocessing
import os
import pickle
from dataclasses import dataclass, replace

os.environ["HF_HOME"] = "set-by-the-script"

import huggingface_hub.constants
import transformers
from transformers.trainer import Trainer

from support.tasks import CLASSIFY, collate


@dataclass
class Arguments(transformers.TrainingArguments):
    #: Not anychip's keyword of this name.
    backend: str = "the script's own"


@dataclass
class WithConstructor(transformers.Seq2SeqTrainingArguments):
    def __init__(self, folder):
        super().__init__(output_dir=folder, report_to="none")


class Scaled(Trainer):
    def __init__(self, scale, **keywords):
        Trainer.__init__(self, **keywords)
        self.scale = scale

    def compute_loss(self, model, inputs, **_):
        return self.scale * model(**inputs).loss

    def train(self):
        return Trainer.train(self, "auto")


class Collator:
    """Takes the arguments along to a loader worker."""

    def __init__(self, args):
        self.args = args

    def __call__(self, rows):
        assert multiprocessing.parent_process()
        assert type(self.args) is type(Arguments("out"))
        return collate(rows)


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    (args,) = transformers.HfArgumentParser(Arguments).parse_args_into_dataclasses()
    model = CLASSIFY.model("bert")
    trainer = Scaled(2, model=model, args=args, train_dataset=CLASSIFY.rows(13), data_collator=Collator(args))
    trainer.train()
    trainer.save_model()

    import anychip

    assert anychip.active_runtime() is trainer.runtime
    assert huggingface_hub.constants.HF_HOME == "set-by-the-script"
    assert "eval_strategy" in inspect.signature(transformers.TrainingArguments).parameters
    for other in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args), replace(args)):
        assert (type(other), other.to_dict()) == (type(args), args.to_dict())
    for other in (trainer, transformers.Seq2SeqTrainer(model, WithConstructor("other")), Trainer(model)):
        assert isinstance(other, anychip.Trainer)
        assert isinstance(other.args, anychip.TrainingArguments)
    print(trainer.plan["precision"].reason)
