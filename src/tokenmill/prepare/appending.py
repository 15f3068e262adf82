"""What an append may add to a corpus, and how the new corpus starts from the old."""

from __future__ import annotations

import logging
from dataclasses import replace

import msgspec

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.options import flag
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.index import damaged, dtype_for
from tokenmill.corpus.manifest import Manifest, manifest_stamp
from tokenmill.prepare.calls import Call
from tokenmill.prepare.conversations.formats import ChatFormat
from tokenmill.prepare.framing import special_ids
from tokenmill.prepare.staging import BuildJob
from tokenmill.readers.records import MEMBER_MARK
from tokenmill.tokenizers.base import require_same_tokenizer

_log = logging.getLogger(__name__)


def append_job(job: BuildJob, corpora: list[Corpus]) -> BuildJob | None:
    """The job of adding those inputs that the corpora lack; None if they lack none."""
    for corpus in corpora:
        _check_fit(job, corpus)
    new, *others = (_new_inputs(job.call, corpus) for corpus in corpora)
    if any(other != new for other in others):
        raise ConfigError(
            f"{corpora[0].path} and the other keys' corpora hold different ones of these inputs. "
            "Append to one key at a time."
        )
    if not new:
        return None
    if held := len(job.inputs) - len(new):
        _log.info("The corpus holds %d of the inputs already. Adding the other %d.", held, len(new))
    call = msgspec.structs.replace(
        job.call,
        inputs=[job.call.inputs[number] for number in new],
        bases=[manifest_stamp(f"{corpus.path}.json") for corpus in corpora],
    )
    return replace(job, inputs=[job.inputs[number] for number in new], call=call)


def _manifest(corpus: Corpus) -> Manifest:
    manifest = corpus.store.manifest
    if manifest is None or manifest.tokenizer is None:
        raise ConfigError(
            f"{corpus.path} does not record its tokenizer. Record it first: tokenmill convert "
            f"{corpus.path} --output-prefix {corpus.path} --tokenizer NAME --overwrite"
        )
    return manifest


def _check_fit(job: BuildJob, corpus: Corpus) -> None:
    framing, dtype = _manifest(corpus).framing, dtype_for(job.tokenizer.vocab_size)
    eod = special_ids(job.recipe, job.tokenizer).get("eod")
    chat = ChatFormat.of(job.call.options, job.tokenizer)
    require_same_tokenizer(
        [("this build", job.tokenizer.fingerprint), (corpus.path, corpus.tokenizer_fingerprint)],
        f"To append, pass --tokenizer {corpus.path}.tokenizer, or use another prefix",
        ConfigError,
    )
    if corpus.dtype != dtype:
        cause = (
            f"it holds {corpus.dtype.name}, and this tokenizer's ids are {dtype.name}. "
            "Pass it through `tokenmill convert --tokenizer`"
        )
    elif framing is not None and (odd := sorted({*framing} ^ {*job.call.framing})):
        built, fix = ("with", "Pass") if odd[0] in framing else ("without", "Leave out")
        option = flag(odd[0]).replace("--apply-template", "the template of --tokenizer-type")
        cause = f"it was built {built} {option}. {fix} {option}"
    elif job.recipe.append_eod and corpus.special_ids.get("eod", eod) != eod:
        cause = f"its documents end with id {corpus.special_ids['eod']}, not {eod}. Set --eod-token"
    elif job.recipe.chat and ChatFormat.of_corpus(corpus) not in (None, chat):
        cause = (
            "its conversations went through another chat template, or with other variables. "
            f"Pass the --chat-template and --chat-variable that {corpus.path}.json lists"
        )
    else:
        if framing is None:
            _log.warning(
                "%s does not record which begin and end tokens it has. Check that yours match.",
                corpus.path,
            )
        return
    raise ConfigError(f"Cannot append to {corpus.path}: {cause}, or use another prefix.")


def _new_inputs(call: Call, corpus: Corpus) -> list[int]:
    manifest = _manifest(corpus)
    try:
        calls = msgspec.convert([manifest.build, *manifest.appends], list[Call])
    except msgspec.ValidationError as error:
        raise damaged(f"{corpus.path}.json", str(error)) from None
    held = {each for earlier in calls for each in earlier.inputs}
    # Data in memory has a label such as <dataset> for its path, which says nothing of content.
    paths = {entry.path for entry in manifest.inputs if not str(entry.path).startswith("<")}
    paths |= {str(path).partition(MEMBER_MARK)[0] for path in paths}
    new = [n for n, each in enumerate(call.inputs) if each.stamp is None or each not in held]
    for each in (call.inputs[number] for number in new):
        if each.stamp is not None and each.path in paths:
            raise DataError(
                f"{corpus.path} holds documents of {each.path} already, and the file may have "
                "changed since. Put only the new records in a file of another name and append "
                "that, or rebuild the corpus."
            )
    return new
