"""What programs may rely on: names, parameters, members, commands, flags and experiments' keys.

`python tests/public_surface.py` adds what is new to `frozen/public.txt`. It removes nothing.
"""

import argparse
import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

import tokenmill as tm
from tokenmill.cli.main import COMMANDS
from tokenmill.core.config_text import to_text
from tokenmill.experiments.registry import experiment_names
from tokenmill.models.base import LanguageModel

FROZEN = Path(__file__).parent / "frozen" / "public.txt"
SEPARATOR = " | "

# A run fills these in from `model.init_from`.
_DERIVED_KEYS = r"model\.(architecture|base\w*|decoding|decoder_start_id|task)"
# tokenmill's packages call these on each other's objects. They are no part of the promise.
_INTERNAL = """
BlankInfilling.builder BlankInfilling.order BlankInfilling.settings Causal.builder Causal.order
Causal.settings CausalStreams.builder CausalStreams.order CausalStreams.settings Collator.stage
Collator.stage_columns Corpus.documents Corpus.documents_at Corpus.forget_files Corpus.parent
Corpus.read Corpus.read_mask Corpus.request Corpus.sequence_lengths Corpus.split_of Corpus.store
Corpus.arrays Corpus.remote_ranges
Corpus.token_offsets Corpus.views DataLoader.even_out_for_training DataSet.column_values
DataSet.flat_column Evaluator.driver Experiment.following Experiment.prepare
LRSchedCallback.larger_better MaskedLM.builder MaskedLM.order MaskedLM.settings MultiTask.following
MultiTask.inherited MultiTask.keys_for MultiTask.prepare MultiTask.refuse_split_weights
Loader.steps_holding LoaderTrainer.get_train_dataloader RecordLoader.fingerprint
RecordTask.following RecordTask.prepare SequentialSampler.seed SequentialSampler.shuffle
SortedSampler.seed SortedSampler.shuffle SpanCorruption.builder SpanCorruption.order
SpanCorruption.settings Task.following Task.prepare Tokenizer.config Tokenizer.configured_template
Tokenizer.control_ids Tokenizer.encode_reference Tokenizer.files Tokenizer.literal_in_corpora
Tokenizer.chat_templates Tokenizer.named_tokens Tokenizer.with_config
Tokenizer.plain Tokenizer.template TrainConfig.in_steps
TrainConfig.last_step TrainConfig.resolved TrainConfig.warmup Trainer.driver
"""
INTERNAL = set(_INTERNAL.split())

# Classes that programs are given, and never make: from where, and their homes.
RESULTS = {
    "`Curation.dropped`": "curation.curation:Drop",
    "`curate`, to `progress`": "curation.options:ScanProgress",
    "`Index.find`": "retrieval.index:Hit",
    "`Index.spans`": "retrieval.index:FoundSpan",
    "`preprocess`": "prepare.build:Built",
    "`preprocess`, to `progress`": "prepare.options:Progress",
    "`trace` and `Loader.trace`": "loader.source:Piece",
    "`Loader.to_torch`": "loader.torch_dataset:CountingLoader",
    "`evaluate_run`": "evaluate.scoring:Evaluation",
    "`beam_search`": "decoding.beams:Hypothesis",
    "`run_demo`": "experiments.demo:Demo",
}


def result_members(home):
    module, name = home.split(":")
    return members(getattr(import_module(f"tokenmill.{module}"), name))


def own_classes(kind):
    return [each for each in kind.__mro__ if each.__module__.startswith("tokenmill.")]


def members(kind):
    """Name to value; None for a data attribute. What a public base has is listed only there."""
    bases = [base for base in own_classes(kind)[1:] if getattr(tm, base.__name__, None) is base]
    inherited = {name for base in bases for each in own_classes(base) for name in declared(each)}
    found = {}
    for each in reversed(own_classes(kind)):
        found |= declared(each)
    hidden = {name.partition(".")[2] for name in INTERNAL if name.startswith(f"{kind.__name__}.")}
    return {
        name: value
        for name, value in sorted(found.items())
        if not name.startswith("_") and name not in inherited | hidden
    }


def declared(kind):
    assigned = re.findall(r"\bself\.(\w+)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", source_of(kind))
    found = dict.fromkeys([*assigned, *inspect.get_annotations(kind)])
    for name, value in vars(kind).items():
        if isinstance(value, (classmethod, staticmethod)):
            found[name] = getattr(kind, name)
        else:
            described = inspect.isfunction(value) or isinstance(value, (property, cached_property))
            found[name] = value if described else None
    return found


def source_of(kind):
    try:
        return inspect.getsource(kind)
    except OSError:  # A class that a function made.
        return ""


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # An exception, or a subclass of dict.
        return []
    return [each for each in found if each.name != "self" and not each.name.startswith("_")]


def spelled(parameter):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    default = parameter.default
    if default is parameter.empty:
        return stars + parameter.name
    plain = default is None or isinstance(default, (str, int, float, tuple))
    return f"{parameter.name}={repr(default) if plain else '...'}"


def facts_of(value):
    if not callable(value):
        return []
    return [
        f"{number}:{spelled(each)}" if each.kind <= each.POSITIONAL_OR_KEYWORD else spelled(each)
        for number, each in enumerate(parameters(value))
    ]


def parser_of(command):
    parser = argparse.ArgumentParser(prog=f"tokenmill {command}", add_help=False)
    import_module(f"tokenmill.cli.{command.replace('-', '_')}").add_arguments(parser)
    return parser


def flags_of(command):
    for action in parser_of(command)._actions:
        for flag in action.option_strings or [action.metavar or action.dest]:
            yield flag
            yield from (f"{flag}={choice}" for choice in action.choices or ())


def experiments():
    for name in experiment_names():
        keys = re.findall(r"^([\w.]+) :", to_text(tm.get_experiment(name)), re.MULTILINE)
        yield name, [key for key in keys if not re.fullmatch(_DERIVED_KEYS, key)]


def surface():
    """Each public thing, with its parameters (numbered if positional), flags or keys."""
    found = {}
    for name in tm.__all__:
        value = getattr(tm, name)
        found[f"tm.{name}"] = facts_of(value)
        if inspect.isclass(value):
            found |= {f"tm.{name}.{key}": facts_of(each) for key, each in members(value).items()}
            special = ("__len__", "__getitem__", "__iter__", "__next__", "__call__", "__enter__")
            own = [key for key in special if any(key in vars(c) for c in own_classes(value))]
            found |= {f"tm.{name}.{key}": [] for key in own}
    found |= {f"result of {call}": list(result_members(home)) for call, home in RESULTS.items()}
    found["a model's call"] = [x for x in facts_of(LanguageModel.forward) if "memory" not in x]
    found |= {f"tokenmill {command}": list(flags_of(command)) for command in COMMANDS}
    return found | {f"experiment {name}": keys for name, keys in experiments()}


def frozen():
    lines = (line.split(SEPARATOR) for line in FROZEN.read_text().splitlines())
    return {name: facts for name, *facts in lines}


def lacking(wanted, present):
    """What `wanted` has and `present` has not. A required argument may have gained a default."""
    return [name for name in wanted if name not in present] + [
        f"{name}: {fact}"
        for name, facts in wanted.items()
        for fact in facts
        if name in present
        and not any(each == fact or each.startswith(f"{fact}=") for each in present[name])
    ]


if __name__ == "__main__":
    now = surface()
    if FROZEN.exists() and (gone := lacking(frozen(), now)):
        raise SystemExit("These were released, and must keep working:\n" + "\n".join(gone))
    FROZEN.write_text("".join(SEPARATOR.join([name, *now[name]]) + "\n" for name in now))
