"""The built-in image experiment."""

from tokenmill.experiments.registry import experiment
from tokenmill.models.classifier import ClassifierConfig
from tokenmill.models.layers import Conv, Dense, Dropout, MaxPool, Stack
from tokenmill.tasks.classification import ImageClassification
from tokenmill.tasks.images import ImageData
from tokenmill.train.settings import TrainConfig


def _block(name: str, channels: int) -> Stack:
    conv = Conv(name="conv", channels=channels, window=5)
    return Stack(name=name, layers=(conv, MaxPool(name="pool"), Dropout(name="drop", rate=0.2)))


@experiment("image.mnist.LeNet5")
def lenet5() -> ImageClassification:
    """Lingvo's LeNet-5 of 763,810 parameters, on a folder of MNIST's IDX files."""
    return ImageClassification(
        data=ImageData(batch_size=256),
        model=ClassifierConfig(
            input_shape=(1, 28, 28),
            classes=10,
            layers=(_block("first", 20), _block("second", 50), Dense(name="hidden", outputs=300)),
        ),
        train=TrainConfig(
            steps=1_000_000,
            lr=1e-4,
            schedule="exponential",
            decay_start=100_000,
            decay_steps=1_000_000,
            optimizer="adam",
            warmup_steps=0,
            beta2=0.999,
            epsilon=1e-6,
            weight_decay=0.0,
            clip_norm=None,
            log_every=100,
            checkpoint_seconds=10.0,
        ),
    )
