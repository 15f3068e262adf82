"""The `image.*` experiments: a classifier, trained on labelled images."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from torch.nn import functional

from tokenmill.core.checks import check_range
from tokenmill.core.config import kind
from tokenmill.core.errors import ConfigError
from tokenmill.models.classifier import Classifier, ClassifierConfig
from tokenmill.models.devices import batches_ahead, find_device
from tokenmill.tasks.images import ImageData, Images
from tokenmill.tasks.initial_model import initial_model
from tokenmill.tasks.shuffled import ShuffledBatches, in_order
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule


class Classify(TaskModule):
    """The cross-entropy of `labels`, and how often a label is the best guess or in the top five."""

    model: Classifier

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def check(self, batch: Batch) -> None:
        check_range(batch["labels"], 0, self.model.config.classes - 1, "labels")

    def loss_weight(self, batch: Batch) -> float:
        return len(batch["labels"])

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"images": len(batch["labels"])}

    def forward(self, batch: Batch) -> Metrics:
        logits, labels = self.model(batch["images"]).float(), batch["labels"]
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        rows = len(labels)
        return {
            "loss": (functional.cross_entropy(logits, labels, reduction="sum"), rows),
            "accuracy": (hits[:, 0].sum(), rows),
            "top5_accuracy": (hits.sum(), rows),
        }


@kind("classification")
@dataclass(frozen=True, kw_only=True)
class ImageClassification(Experiment):
    data: ImageData
    model: ClassifierConfig

    def prepare(self) -> Job:
        ahead = batches_ahead(find_device(self.train.device))
        train, test = self._read("train"), self._read("t10k")
        settings = self.train.in_steps(lambda: len(train) / self.data.batch_size)
        config = replace(self, train=settings.resolved(batch_size=self.data.batch_size))
        model = initial_model(self.model, self.seed)
        driver = TorchDriver(Classify(model), config, [self.data.batch_size])
        whole_test_set = partial(in_order, test, self.data.batch_size)
        return Job(
            config=config,
            driver=driver,
            batches=ShuffledBatches(train, self.data.batch_size, self.seed, ahead),
            eval_sets={"valid": whole_test_set},  # MNIST has no third part.
            test_sets={"test": whole_test_set},
            set_notes=["valid and test are the same images, those of t10k."],
            fingerprints={"data.train": train.fingerprint + test.fingerprint},
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{len(train):,} images ({driver.description})",
        )

    def _read(self, part: str) -> Images:
        images = self.data.read(part)
        if (shape := (1, *images.pixels.shape[1:])) != self.model.input_shape:
            raise ConfigError(
                f"the {part} images in {self.data.train} do not have model.input_shape, "
                f"{list(self.model.input_shape)}. Set it to {list(shape)}."
            )
        if (label := int(images.labels.max())) >= self.model.classes:
            raise ConfigError(
                f"the {part} labels in {self.data.train} go up to {label}. "
                f"Raise model.classes from {self.model.classes} to {label + 1}."
            )
        return images
