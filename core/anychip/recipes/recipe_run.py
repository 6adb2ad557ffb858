"""One run of `anychip train`, from its settings to a saved model."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import ProgressCallback, TrainerState, set_seed

from anychip.attributes import replaced
from anychip.contracts import Collectives
from anychip.errors import AnychipError, SettingError, warn
from anychip.layout.together import failing_together
from anychip.plan import Plan
from anychip.recipes import adapters, final_save, merging, models, output, quantising, refusals
from anychip.recipes.callbacks import AtTrainBegin, EarlyStopping, EvaluateLastStep, FrequentLogs, Progress, scores
from anychip.recipes.data.cache import Cache
from anychip.recipes.data.splits import load_data
from anychip.recipes.generated_samples import GeneratedSample, generate_samples, obstacle_to_generating
from anychip.recipes.journal import Journal
from anychip.recipes.optimizers import CYCLICAL, optimizer_for
from anychip.recipes.recipe_trainer import RecipeTrainer
from anychip.recipes.remedies import first_line
from anychip.recipes.settings import job as jobs
from anychip.recipes.settings.resolving import Settings, known_settings
from anychip.recipes.settings.values import Given
from anychip.recipes.tasks.causal_lm import CausalLM
from anychip.recipes.tasks.text_classification import TextClassification
from anychip.runtime.runtime import engine_of
from anychip.trainer.binding import choose_runtime


@dataclass
class Outcome:
    folder: Path
    plan: Plan
    #: Whether this rank speaks for the run, and has anything true to say.
    reports: bool
    metrics: dict[str, float] = field(default_factory=dict)
    #: The evaluation before training, if there was one.
    before: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    samples: list[GeneratedSample] = field(default_factory=list)


@contextmanager
def _leader_first(world: Collectives) -> Iterator[None]:
    """Run the block on rank 0 first. The others then find its downloads and caches, or raise its error."""
    with failing_together(world, AnychipError):
        if world.rank == 0:
            yield
    if world.rank:
        yield


class Run:
    def __init__(self, settings: Settings) -> None:
        """Refuse all that can be refused before the model is downloaded."""
        self._settings, self._adapter = settings, settings.find_adapter()
        self._job = models.base_job(settings.job, self._adapter)
        jobs.check(self._job)
        if self._job.bits:
            quantising.require_bitsandbytes(self._job.bits)
        if self._adapter or (self._job.lora and not self._job.eval_only):
            adapters.import_peft()
        settings.derive(performance_metrics=True)
        args = settings.arguments()
        self._task = (CausalLM if self._job.task == jobs.CAUSAL else TextClassification)(self._job, args)
        refusals.check_arguments(self._task, args)
        if self._adapter:
            refusals.check_adapter(settings, self._adapter, self._task.peft_task)
        self._optimizer = optimizer_for(settings["optim"], args)
        self._runtime = choose_runtime(args, None, None, Plan())
        self._engine = engine_of(self._runtime)
        self._world = self._runtime.collectives
        self._watcher, self._progress = refusals.Watcher(), Progress()
        self._merge: merging.Merge | None = None
        may_shard = self._world.size > 1 and bool(self._engine.mesh.fully_shard or settings["layout"])
        self._request = models.ModelRequest(
            self._job, self._adapter, self._runtime.device, self._engine.precision.name, may_shard
        )

    def _take_place(self, until: ExitStack) -> None:
        settings = self._settings
        with _leader_first(self._world):
            place = None if self._world.rank else self._find_place(until)
        self._folder, self._resumes = self._world.broadcast_object(place or (Path(), False))
        settings.derive(output_dir=str(self._folder))
        self._args = self._arguments()
        self._note_layout()
        self._leads = self._world.rank == 0 and self._runtime.backend.capabilities.real_results
        self._journal = Journal(
            settings, self._folder, self._watcher, writes=self._leads and not self._job.dry_run, resumes=self._resumes
        )

    def _find_place(self, until: ExitStack) -> tuple[Path, bool]:
        """The output folder, and whether the run goes on from a checkpoint there."""
        folder, wanted = output.choose_folder(self._settings), output.wanted_checkpoint(self._settings)
        if not self._job.dry_run:
            until.enter_context(output.claimed(folder, is_ours=not (self._settings["output_dir"] or wanted)))
        with self._warning_in_a_dry_run():
            output.check_folder(folder, self._settings)
        return folder, output.continues_run(folder, self._settings)

    @contextmanager
    def _warning_in_a_dry_run(self) -> Iterator[None]:
        try:
            yield
        except SettingError as refusal:
            if not self._job.dry_run:
                raise
            warn(f"The run itself would be refused: {refusal}")

    def _arguments(self) -> Any:
        job = self._job
        overwrite = {"overwrite_output_dir": True} if job.overwrite_output_dir and not self._resumes else {}
        args: Any = self._settings.arguments(output_dir=str(self._folder), **overwrite)
        if (job.mlflow_tracking_uri or job.mlflow_experiment) and "mlflow" not in args.report_to:
            args.report_to = [*args.report_to, "mlflow"]
        if job.has_choice_head:  # The head smooths the tokens' labels itself.
            vars(args).update(label_smoothing_factor=0.0, label_names=["labels"], remove_unused_columns=False)
        return args

    def _note_layout(self) -> None:
        """What a launcher or the environment chose is needed to repeat the run, too."""
        given, processes = self._settings.given, self._engine.mesh.processes
        for name, choice in self._engine.choices.items():
            if name in known_settings() and choice.from_environment:
                given.setdefault(name, Given(choice.value, choice.source))
        if processes.size == processes.local_size != self._job.nproc:
            given["nproc"] = Given(processes.size, "the launcher")

    def start(self) -> Outcome:
        with ExitStack() as cleanup:
            cleanup.callback(self._progress.close)
            self._take_place(cleanup)
            with self._journal.keeping(to_mlflow="mlflow" in self._args.report_to):
                with _leader_first(self._world):
                    self._load()
                return self._dry_run() if self._job.dry_run else self._train()

    def _load(self) -> None:
        job, record = self._job, self._journal.record
        cache = Cache.at(job.cache_dir, job.ignore_cache and not self._engine.mesh.processes.local_rank)
        self._data = load_data(job, self._task.columns, cache)
        refusals.check_evaluation(self._settings, self._args, self._data)
        set_seed(self._args.seed)
        self._loaded = self._task.load(self._data, self._request)
        self._check_untrained_weights()
        if not job.eval_only:
            self._check_final_save()

        parts = self._data.parts()
        record.data = {
            part: {"source": rows.name, "rows": len(rows), "fingerprint": rows.fingerprint}
            for part, rows in parts.items()
        }
        backend = self._runtime.backend.name
        record.layout = {"backend": backend, "processes": self._world.size, "threads": torch.get_num_threads()}
        if commit := getattr(self._loaded.model.config, "_commit_hash", None):
            record.versions["model"] = commit
        if earlier := self._journal.resumed or self._settings.repeated:
            refusals.compare_with_earlier(
                self._settings, record, earlier, repeating=self._settings.repeated is not None
            )
        if self._journal.resumed:
            record.changed_on_resume = refusals.compare_with_resumed(record, self._journal.resumed)
        elif self._settings.repeated and not job.eval_only:
            refusals.check_repeatable(self._settings.repeated)
        wanted = [part for part in parts if part == "eval" or not job.eval_only]
        self._sets = {part: self._task.encode(parts[part], self._loaded, cache) for part in wanted}

    def _check_untrained_weights(self) -> None:
        adapter, untrained = self._adapter, self._loaded.untrained
        untrained = adapters.left_untrained(adapter, untrained) if adapter else untrained
        if untrained and self._job.eval_only:
            warn(f"The model has no trained {untrained[0]}, so it only guesses.")
        elif untrained and adapter:
            raise SettingError(
                f"The adapter {adapter.folder} has no {untrained[0]}, which would stay random. Make a model of it with "
                "`anychip merge`, and give that as --model."
            )

    def _check_final_save(self) -> None:
        job, model = self._job, self._loaded.model
        if job.merge and self._adapter and (obstacle := merging.obstacle_to_merging(self._adapter)):
            raise SettingError(f"{obstacle} Give --no-merge.")
        final_save.rehearse(self._loaded)
        if job.merge and self._world.rank == 0:
            needed = final_save.weight_bytes(model, models.weight_type(job.dtype, model.config))
            if not self._resumes:  # An earlier run's model is removed first.
                needed -= sum(file.stat().st_size for file in self._folder.glob("model*.safetensors"))
            with self._warning_in_a_dry_run():
                otherwise = " --no-merge saves only the adapter." if job.lora else ""
                final_save.require_room(self._folder, needed, "the trained model", otherwise)

    def _build_trainer(self) -> RecipeTrainer:
        job, args, loaded = self._job, self._args, self._loaded
        model = models.choose_trained_weights(job, self._adapter, loaded, self._task.peft_task)
        callbacks = [self._watcher, self._journal, EvaluateLastStep()]
        if not self._settings.given.keys() & {"logging_steps", "logging_strategy"}:
            callbacks.append(FrequentLogs())
        if job.early_stopping_patience and not job.eval_only:
            callbacks.append(EarlyStopping(job.early_stopping_patience, job.early_stopping_threshold))
        self._explain(model)
        trainer = RecipeTrainer(
            model=model,
            args=args,
            train_dataset=self._sets.get("train"),
            eval_dataset=self._sets.get("eval"),
            processing_class=loaded.tokenizer,
            callbacks=callbacks,
            optimizer_cls_and_kwargs=self._optimizer,
            runtime=self._runtime,
            **self._task.trainer_keywords(loaded),
        )
        trainer.cyclical = self._settings["lr_scheduler_type"] == CYCLICAL
        trainer.reports_perplexity = job.task == jobs.CAUSAL and not job.has_choice_head
        if job.lora and not job.eval_only:
            classifies = job.task == jobs.CLASSIFY
            trainer.base_settings = models.base_settings(self._request, loaded.model.config, classifies=classifies)
            trainer.after_final_adapter = self._merge_adapters
        if trainer.pop_callback(ProgressCallback) is not None:
            trainer.add_callback(self._progress)
        self._journal.trainer = trainer
        return trainer

    def _explain(self, model: torch.nn.Module) -> None:
        plan, data = self._runtime.plan, self._data
        for part, rows in data.parts().items():
            if part in self._sets:
                reason = f"from {rows.name}"
                if part == "eval" and data.is_held_out:
                    reason = f"held out of {rows.name}, since no evaluation rows are given"
                if len(self._sets[part]) != len(rows):
                    reason = f"made of {len(rows)} rows {reason}"
                plan.record({"train": "training rows", "eval": "evaluation rows"}[part], len(self._sets[part]), reason)
        if not self._job.eval_only:
            trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            plan.record("trained weights", trained, f"of {quantising.count_weights(model)}")
        dtype = str(models.weight_type(self._job.dtype, self._loaded.model.config)).removeprefix("torch.")
        quantised = f"; the blocks' linear layers are in {self._job.bits} bits" if self._job.bits else ""
        under = f", under the adapter {self._adapter.folder}" if self._adapter else ""
        plan.record("model", dtype, f"{self._job.model or 'a new one'}{under}{quantised}")
        plan.record("columns", ", ".join(each.name for each in self._task.columns.values()), self._task.reading)

    def _dry_run(self) -> Outcome:
        args = self._args
        with (
            tempfile.TemporaryDirectory() as scratch,
            replaced(args, output_dir=scratch, push_to_hub=False, report_to=[]),
            refusals.explaining_set_up(self._watcher),
        ):
            trainer = self._build_trainer()
            if "train" in self._sets:
                trainer.choose_layout()
                rows, step_rows = len(self._sets["train"]), trainer.get_total_train_batch_size(args)
                in_epoch = rows // step_rows if args.dataloader_drop_last else math.ceil(rows / step_rows)
                steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
                trainer.create_optimizer_and_scheduler(steps)
                trainer.plan.record("steps", steps, f"{in_epoch} in an epoch")
        return Outcome(self._folder, trainer.plan, self._world.rank == 0)

    def _train(self) -> Outcome:
        with ExitStack() as until_saved:
            with refusals.explaining_set_up(self._watcher):
                trainer = self._build_trainer()
                # A signal that comes too late to stop the training waits for the model, which may be in no checkpoint.
                trainer.add_callback(AtTrainBegin(lambda: until_saved.enter_context(self._runtime.catch_signals())))
                metrics = {} if self._job.eval_only else trainer.train().metrics
            outcome = Outcome(self._folder, trainer.plan, self._leads)
            self._journal.take_folder()
            if not self._job.eval_only:
                self._save(trainer, metrics, outcome)
        if "eval" in self._sets:
            outcome.metrics.update(found := self._evaluate(trainer))
            with self._saving("the evaluation's results"):
                trainer.save_metrics("eval", found)
        if self._job.task == jobs.CAUSAL and self._job.samples and self._leads:
            self._generate(trainer, outcome)
        return outcome

    def _generate(self, trainer: RecipeTrainer, outcome: Outcome) -> None:
        placed, examples = self._engine.as_it_is(trainer.model), self._sets.get("eval", self._sets.get("train"))
        if not (obstacle := obstacle_to_generating(self._job, placed)):
            try:
                outcome.samples = generate_samples(placed, self._loaded.tokenizer, examples, self._job.samples)
            except Exception as error:  # The model is saved, and a run must not fail for its summary.
                obstacle = f"generating failed ({first_line(error)})"
        if obstacle:
            outcome.notes.append(f"There are no samples, since {obstacle}.")

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        """All ranks wait for the block, since the launcher ends the others when the first one exits."""
        with failing_together(self._world), output.writing(what, self._folder), self._journal.noting_files():
            yield

    def _save(self, trainer: RecipeTrainer, metrics: dict[str, float], outcome: Outcome) -> None:
        with self._saving("the model"):
            trainer.save_model()
            # A run that had finished already keeps its figures.
            if self._watcher.stepped or not (self._folder / "train_results.json").exists():
                trainer.save_metrics("train", metrics)
                trainer.save_state()
                outcome.metrics.update(metrics)
        self._describe_training(trainer.state, outcome)
        if self._merge:
            outcome.notes.append(self._merge.describe())

    def _evaluate(self, trainer: RecipeTrainer) -> dict[str, float]:
        logs, keeps_best = list(trainer.state.log_history), self._args.load_best_model_at_end
        last = next((entry for entry in reversed(logs) if scores(entry)), None)
        if last and last["step"] == trainer.state.global_step and self._watcher.stepped and not keeps_best:
            return {name: value for name, value in last.items() if name != "step"}  # These weights have had theirs.
        found = trainer.evaluate()
        if keeps_best:  # The best model's scores are not those of the last step.
            trainer.state.log_history = logs
        return found

    def _describe_training(self, state: TrainerState, outcome: Outcome) -> None:
        outcome.before = next((scores(entry) for entry in state.log_history if not entry["step"] and scores(entry)), {})
        if state.global_step < state.max_steps:
            outcome.notes.append(f"Stopped early, at step {state.global_step} of {state.max_steps}.")
        if self._args.load_best_model_at_end and state.best_model_checkpoint:
            best = self._args.metric_for_best_model
            outcome.notes.append(f"Kept the model with the best {best}, from {Path(state.best_model_checkpoint).name}.")

    def _merge_adapters(self) -> None:
        """Merge from the files, since the model in training may be sharded or quantised."""
        if self._leads and self._job.merge:
            self._merge = merging.merge_into_run_folder(self._folder, trust_remote_code=self._job.trust_remote_code)
        elif self._leads and "config.json" in self._journal.record.files:  # It is from before the run was resumed.
            merging.remove_merged_model(self._folder)
