"""From raw text to a trained language model: text, token corpus, batches, training.

The names listed here are the public interface; the subpackages are private. Each name is imported
on first use, so `import tokenmill` loads nothing heavy.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers know the name; importing it from `typing` costs 10 ms.

__version__ = "0.1.0"

_HOMES = {
    "BeamSearch": "train.beams",
    "BlankInfilling": "objectives.infilling.objective",
    "Causal": "objectives.causal",
    "CausalStreams": "objectives.streams",
    "Collator": "collate.collator",
    "Corpus": "corpus.corpus",
    "DataBundle": "data.tables.bundle",
    "DataSet": "data.tables.dataset",
    "Vocabulary": "data.tables.vocabulary",
    "BucketedBatchSampler": "data.loading.samplers",
    "DataLoader": "data.loading.loader",
    "JittorDataLoader": "data.loading.loader",
    "MixDataLoader": "data.loading.mixing",
    "OneflowDataLoader": "data.loading.loader",
    "PaddleDataLoader": "data.loading.loader",
    "RandomSampler": "data.loading.samplers",
    "SequentialSampler": "data.loading.samplers",
    "SortedSampler": "data.loading.samplers",
    "TorchDataLoader": "data.loading.loader",
    "prepare_dataloader": "data.loading.preparing",
    "prepare_jittor_dataloader": "data.loading.preparing",
    "prepare_oneflow_dataloader": "data.loading.preparing",
    "prepare_paddle_dataloader": "data.loading.preparing",
    "prepare_torch_dataloader": "data.loading.preparing",
    "Loader": "data.loader",
    "MaskedLM": "objectives.masked",
    "NestedMap": "core.nested",
    "Origin": "corpus.origins",
    "RecordFiles": "readers.indexed",
    "RecordLoader": "data.records.loader",
    "decode_example": "readers.example",
    "encode_example": "readers.example",
    "write_tfrecords": "readers.tfrecord_writer",
    "SpanCorruption": "objectives.spans",
    "Tokenizer": "tokenizers.base",
    "TokenmillError": "core.errors",
    "beam_search": "train.beams",
    "bert_records": "objectives.bert_records",
    "export": "train.exporting",
    "filter_english": "prepare.filters",
    "convert": "prepare.merging",
    "corpus_from_texts": "prepare.in_memory",
    "evaluate_run": "experiments.evaluator",
    "generate": "train.decoding",
    "ids_labels_paddings": "tokenizers.lingvo",
    "load_model": "models.pretrained",
    "load_tokenizer": "tokenizers.loading",
    "merge": "prepare.merging",
    "preprocess": "prepare.preprocess",
    "preview": "data.preview",
    "trace": "train.tracing",
    "run_demo": "experiments.demo",
    "run_experiment": "experiments.registry",
    "to_huggingface": "objectives.huggingface",
    "train_tokenizer": "tokenizers.training_inputs",
    "CorpusData": "train.corpus_data",
    "Experiment": "train.experiment",
    "Job": "train.experiment",
    "LanguageModeling": "train.language",
    "Model": "models.base",
    "ModelConfig": "models.base",
    "MultiTask": "train.multitask",
    "Task": "train.tasks",
    "TrainConfig": "train.settings",
    "check_numerics": "core.checks",
    "check_range": "core.checks",
    "check_shape": "core.checks",
    "experiment": "experiments.registry",
    "get_experiment": "experiments.registry",
    "kind": "core.config",
    "make_driver": "train.assembly",
    "GradClipCallback": "train.trainer.callbacks",
    "WarmupCallback": "train.trainer.callbacks",
    "LRSchedCallback": "train.trainer.callbacks",
    "LoadBestModelCallback": "train.trainer.callbacks",
    "EarlyStopCallback": "train.trainer.callbacks",
    "CheckpointCallback": "train.trainer.callbacks",
    "Callback": "train.trainer.events",
    "SpanFPreRecMetric": "train.trainer.metrics",
    "ClassifyFPreRecMetric": "train.trainer.metrics",
    "Accuracy": "train.trainer.metrics",
    "Metric": "train.trainer.metrics",
    "Evaluator": "train.trainer.evaluator",
    "Trainer": "train.trainer.trainer",
    "override": "core.overrides",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
