# The public names. Type checkers read this list, and so does `__init__.py`.

from tokenmill.collate.collator import Collator as Collator
from tokenmill.core.checks import check_numerics as check_numerics
from tokenmill.core.checks import check_range as check_range
from tokenmill.core.checks import check_shape as check_shape
from tokenmill.core.errors import TokenmillError as TokenmillError
from tokenmill.core.nested import NestedMap as NestedMap
from tokenmill.corpus.corpus import Corpus as Corpus
from tokenmill.corpus.origins import Origin as Origin
from tokenmill.curation.curating import curate as curate
from tokenmill.curation.curation import Curation as Curation
from tokenmill.decoding.beams import BeamSearch as BeamSearch
from tokenmill.decoding.beams import beam_search as beam_search
from tokenmill.decoding.chatting import Chat as Chat
from tokenmill.decoding.exporting import export as export
from tokenmill.decoding.generation import generate as generate
from tokenmill.evaluate.checkpoints import evaluate_run as evaluate_run
from tokenmill.evaluate.harness import harness_model as harness_model
from tokenmill.evaluate.model_scores import loglikelihoods as loglikelihoods
from tokenmill.evaluate.model_scores import score as score
from tokenmill.experiments.demo import run_demo as run_demo
from tokenmill.experiments.registry import describe_run as describe_run
from tokenmill.experiments.registry import experiment as experiment
from tokenmill.experiments.registry import get_experiment as get_experiment
from tokenmill.experiments.registry import override as override
from tokenmill.experiments.registry import run_experiment as run_experiment
from tokenmill.loader.loader import Loader as Loader
from tokenmill.loader.preview import preview as preview
from tokenmill.models.base import ModelConfig as ModelConfig
from tokenmill.models.pretrained import load_model as load_model
from tokenmill.objectives.causal import Causal as Causal
from tokenmill.objectives.huggingface import to_huggingface as to_huggingface
from tokenmill.objectives.infilling.objective import BlankInfilling as BlankInfilling
from tokenmill.objectives.masked import MaskedLM as MaskedLM
from tokenmill.objectives.spans import SpanCorruption as SpanCorruption
from tokenmill.objectives.streams import CausalStreams as CausalStreams
from tokenmill.prepare.in_memory import corpus_from_texts as corpus_from_texts
from tokenmill.prepare.merging import convert as convert
from tokenmill.prepare.merging import merge as merge
from tokenmill.prepare.preprocess import preprocess as preprocess
from tokenmill.readers.example import decode_example as decode_example
from tokenmill.readers.example import encode_example as encode_example
from tokenmill.readers.indexed import RecordFiles as RecordFiles
from tokenmill.readers.tfrecord_writer import write_tfrecords as write_tfrecords
from tokenmill.records.bert import bert_records as bert_records
from tokenmill.records.loader import RecordLoader as RecordLoader
from tokenmill.retrieval.index import Index as Index
from tokenmill.retrieval.leaks import find_contamination as find_contamination
from tokenmill.retrieval.searching import search as search
from tokenmill.runs.tracing import steps_of as steps_of
from tokenmill.runs.tracing import trace as trace
from tokenmill.tables.bundle import DataBundle as DataBundle
from tokenmill.tables.dataset import DataSet as DataSet
from tokenmill.tables.loading.loader import DataLoader as DataLoader
from tokenmill.tables.loading.loader import JittorDataLoader as JittorDataLoader
from tokenmill.tables.loading.loader import OneflowDataLoader as OneflowDataLoader
from tokenmill.tables.loading.loader import PaddleDataLoader as PaddleDataLoader
from tokenmill.tables.loading.loader import TorchDataLoader as TorchDataLoader
from tokenmill.tables.loading.mixing import MixDataLoader as MixDataLoader
from tokenmill.tables.loading.preparing import prepare_dataloader as prepare_dataloader
from tokenmill.tables.loading.preparing import (
    prepare_jittor_dataloader as prepare_jittor_dataloader,
)
from tokenmill.tables.loading.preparing import (
    prepare_oneflow_dataloader as prepare_oneflow_dataloader,
)
from tokenmill.tables.loading.preparing import (
    prepare_paddle_dataloader as prepare_paddle_dataloader,
)
from tokenmill.tables.loading.preparing import prepare_torch_dataloader as prepare_torch_dataloader
from tokenmill.tables.loading.samplers import BucketedBatchSampler as BucketedBatchSampler
from tokenmill.tables.loading.samplers import RandomBatchSampler as RandomBatchSampler
from tokenmill.tables.loading.samplers import RandomSampler as RandomSampler
from tokenmill.tables.loading.samplers import SequentialSampler as SequentialSampler
from tokenmill.tables.loading.samplers import SortedSampler as SortedSampler
from tokenmill.tables.vocabulary import Vocabulary as Vocabulary
from tokenmill.tasks.multitask import MultiTask as MultiTask
from tokenmill.tasks.own_task import Task as Task
from tokenmill.tasks.record_task import RecordData as RecordData
from tokenmill.tasks.record_task import RecordTask as RecordTask
from tokenmill.tasks.transformers_trainer import LoaderTrainer as LoaderTrainer
from tokenmill.tokenizers.base import Tokenizer as Tokenizer
from tokenmill.tokenizers.lingvo import ids_labels_paddings as ids_labels_paddings
from tokenmill.tokenizers.loading import load_tokenizer as load_tokenizer
from tokenmill.tokenizers.training_inputs import train_tokenizer as train_tokenizer
from tokenmill.train.experiment import Experiment as Experiment
from tokenmill.train.settings import TrainConfig as TrainConfig
from tokenmill.trainer.callbacks import CheckpointCallback as CheckpointCallback
from tokenmill.trainer.callbacks import EarlyStopCallback as EarlyStopCallback
from tokenmill.trainer.callbacks import GradClipCallback as GradClipCallback
from tokenmill.trainer.callbacks import LoadBestModelCallback as LoadBestModelCallback
from tokenmill.trainer.callbacks import LRSchedCallback as LRSchedCallback
from tokenmill.trainer.callbacks import WarmupCallback as WarmupCallback
from tokenmill.trainer.evaluator import Evaluator as Evaluator
from tokenmill.trainer.metrics import Accuracy as Accuracy
from tokenmill.trainer.metrics import ClassifyFPreRecMetric as ClassifyFPreRecMetric
from tokenmill.trainer.metrics import Metric as Metric
from tokenmill.trainer.metrics import SpanFPreRecMetric as SpanFPreRecMetric
from tokenmill.trainer.trainer import Callback as Callback
from tokenmill.trainer.trainer import Trainer as Trainer
from tokenmill.viewer.server import view as view
from tokenmill.viewer.steps import read_step as read_step

__version__: str
