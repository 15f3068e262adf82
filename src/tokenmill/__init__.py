"""From raw text to a trained language model: text, token corpus, batches, training.

The names listed here are the public interface; the subpackages are private. Each name is imported
on first use, so `import tokenmill` loads nothing heavy.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers know the name; importing it from `typing` costs 10 ms.

__version__ = "0.1.0"

_HOMES = {
    "Accuracy": "train.trainer.metrics",
    "BeamSearch": "train.beams",
    "BlankInfilling": "objectives.infilling.objective",
    "BucketedBatchSampler": "data.loading.samplers",
    "Callback": "train.trainer.events",
    "Causal": "objectives.causal",
    "CausalStreams": "objectives.streams",
    "CheckpointCallback": "train.trainer.callbacks",
    "ClassifyFPreRecMetric": "train.trainer.metrics",
    "Collator": "collate.collator",
    "Corpus": "corpus.corpus",
    "DataBundle": "data.tables.bundle",
    "DataLoader": "data.loading.loader",
    "DataSet": "data.tables.dataset",
    "EarlyStopCallback": "train.trainer.callbacks",
    "Evaluator": "train.trainer.evaluator",
    "Experiment": "train.experiment",
    "GradClipCallback": "train.trainer.callbacks",
    "JittorDataLoader": "data.loading.loader",
    "LRSchedCallback": "train.trainer.callbacks",
    "LoadBestModelCallback": "train.trainer.callbacks",
    "Loader": "data.loader",
    "MaskedLM": "objectives.masked",
    "Metric": "train.trainer.metrics",
    "MixDataLoader": "data.loading.mixing",
    "ModelConfig": "models.base",
    "MultiTask": "train.multitask",
    "NestedMap": "core.nested",
    "OneflowDataLoader": "data.loading.loader",
    "Origin": "corpus.origins",
    "PaddleDataLoader": "data.loading.loader",
    "RandomSampler": "data.loading.samplers",
    "RecordData": "train.record_task",
    "RecordFiles": "readers.indexed",
    "RecordLoader": "data.records.loader",
    "RecordTask": "train.record_task",
    "SequentialSampler": "data.loading.samplers",
    "SortedSampler": "data.loading.samplers",
    "SpanCorruption": "objectives.spans",
    "SpanFPreRecMetric": "train.trainer.metrics",
    "Task": "train.own_task",
    "Tokenizer": "tokenizers.base",
    "TokenmillError": "core.errors",
    "TorchDataLoader": "data.loading.loader",
    "TrainConfig": "train.settings",
    "Trainer": "train.trainer.trainer",
    "Vocabulary": "data.tables.vocabulary",
    "WarmupCallback": "train.trainer.callbacks",
    "beam_search": "train.beams",
    "bert_records": "data.bert_records",
    "check_numerics": "core.checks",
    "check_range": "core.checks",
    "check_shape": "core.checks",
    "convert": "prepare.merging",
    "corpus_from_texts": "prepare.in_memory",
    "decode_example": "readers.example",
    "encode_example": "readers.example",
    "evaluate_run": "experiments.evaluator",
    "experiment": "experiments.registry",
    "export": "train.exporting",
    "generate": "train.decoding",
    "get_experiment": "experiments.registry",
    "ids_labels_paddings": "tokenizers.lingvo",
    "load_model": "models.pretrained",
    "load_tokenizer": "tokenizers.loading",
    "merge": "prepare.merging",
    "override": "experiments.registry",
    "prepare_dataloader": "data.loading.preparing",
    "prepare_jittor_dataloader": "data.loading.preparing",
    "prepare_oneflow_dataloader": "data.loading.preparing",
    "prepare_paddle_dataloader": "data.loading.preparing",
    "prepare_torch_dataloader": "data.loading.preparing",
    "preprocess": "prepare.preprocess",
    "preview": "data.preview",
    "run_demo": "experiments.demo",
    "run_experiment": "experiments.registry",
    "to_huggingface": "objectives.huggingface",
    "trace": "train.tracing",
    "train_tokenizer": "tokenizers.training_inputs",
    "write_tfrecords": "readers.tfrecord_writer",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    try:
        home = import_module(f"tokenmill.{_HOMES[name]}")
    except ModuleNotFoundError as error:
        if error.name in ("torch", "safetensors"):
            import_module("tokenmill.core.errors").import_extra(error.name, "train")
        raise
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
