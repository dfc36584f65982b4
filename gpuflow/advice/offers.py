"""Weighs a diagnosis's remedies against the record, and gives the words and the changes of those that stand."""

from __future__ import annotations

import functools
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuflow import units
from gpuflow.advice.remedies import GENERAL_VALUES, remedies_for
from gpuflow.advice.remedies.base import Offer, Remedy, weigh
from gpuflow.advice.remedies.settings import RESEEDING, UNSEEN
from gpuflow.advice.statements import AT_THE_START, IN_THE_LOADERS_FILE
from gpuflow.analysis.diagnosis import Change, Knob, changes_of
from gpuflow.analysis.facts.loaders import LoaderRecord
from gpuflow.analysis.premises import Case
from gpuflow.record import events
from gpuflow.results import Edit

NO_FIX = "gpuflow measured this, and knows no fix that suits this job."
_A_GUESS = "Worth a try, though the record does not show that it will help:"
MOST_RESEEDED = 4


@dataclass
class Advice:
    offers: list[Offer] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # The user must read these along with the edits.
    side_effects: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # These can be made now.
    later: list[Change] = field(default_factory=list)  # These must wait until the notes are dealt with.
    edits: list[Edit] = field(default_factory=list)  # These make the changes safe.

    @property
    def gains(self) -> bool:
        return any(offer.remedy.gains for offer in self.offers)

    @property
    def is_known_to_gain(self) -> bool:
        """A prediction is shown only for a remedy that the record shows will help."""
        return any(offer.remedy.gains and not offer.is_a_guess for offer in self.offers)


def _framework(case: Case) -> str:
    return case.origin.framework.removeprefix("pytorch_")


def _text(remedy: Remedy, case: Case) -> str | None:
    return remedy.texts.get(_framework(case), remedy.text)


def advice_for(case: Case, values: Mapping[str, object], remedies: Sequence[Remedy] | None = None) -> Advice:
    """Weighs the cause's remedies, or else `remedies` if given, whatever the cause and its facts are."""
    diagnosis, advice = case.diagnosis, Advice()
    wanted = [*changes_of(diagnosis.settings), *diagnosis.changes]
    knobs, read = {change.knob for change in wanted}, functools.cache(lambda premise: premise(case))
    if remedies is None:
        remedies = [one for one in remedies_for(diagnosis.cause) if isinstance(case.facts, one.about or object)]
    asked = (one for one in remedies if _text(one, case) and not (one.needs_knob and knobs.isdisjoint(one.knobs)))
    advice.offers = [offer for remedy in asked if (offer := weigh(remedy, read))]
    settings = {change.knob for change in changes_of(diagnosis.settings)}  # The gain rests on these, so they lead.
    advice.offers.sort(key=lambda one: (not one.remedy.gains, settings.isdisjoint(one.remedy.knobs), one.is_a_guess))
    reseeding = any(RESEEDING in offer.mends for offer in advice.offers)
    reseed = _reseed(case) if reseeding else None
    values = {**GENERAL_VALUES, **_of_loader(case, reseed is not None), **values}
    # One setting may be of use only with another, as a queue is with workers, so they wait together.
    must_wait = any(offer.must_wait for offer in advice.offers) or (reseeding and not reseed)
    carried = {knob for offer in advice.offers for knob in offer.remedy.knobs}
    (advice.later if must_wait else advice.changes).extend(change for change in wanted if change.knob in carried)
    if reseed and not must_wait:
        advice.changes, advice.edits = [*advice.changes, Change(Knob.RESEED, True)], [reseed]
    for number, offer in enumerate(advice.offers):
        remedy, text = offer.remedy, _text(offer.remedy, case) or ""
        text += f" `gpuflow help {remedy.name}` prints the code." * remedy.recipe
        text = f"{_A_GUESS} {text[0].lower()}{text[1:]}" if offer.is_a_guess and text[1].islower() else text
        # Several premises may have one check. Those against a silent loss of data come first.
        pressing = sorted(offer.checks, key=lambda one: not one.must_be_known)
        mends = [one.mend for one in offer.mends]
        checks = list({one.check.format_map(values): one.check for one in pressing}.values())
        serious = [one.text for one in offer.effects if one.changes_training]
        # A later remedy keeps its checks in its own text, so that the notes are all about the first change.
        is_shown = not number or (remedy.needs_knob and not knobs.isdisjoint(remedy.knobs))
        if offer.must_wait or (must_wait and RESEEDING in offer.mends):
            text, mends, checks = " ".join([*mends, *checks, f"Then {text[0].lower()}{text[1:]}"]), [], []
        advice.fixes.append(text if is_shown else " ".join([text, *mends, *checks, *serious]))
        advice.notes += [*mends, *checks, *serious] * is_shown
        advice.side_effects += [one.text for one in offer.effects if not one.changes_training]
    advice.fixes, advice.notes, advice.side_effects = (
        list(dict.fromkeys(text.format_map(values) for text in texts))
        for texts in (advice.fixes, advice.notes, advice.side_effects)
    )
    return advice


def _of_loader(case: Case, reseeds: bool) -> dict[str, str]:
    datasets = [record.dataset for record in case.loaders]
    handle = next((pair for one in datasets if one.held for pair in one.held.handles), None)
    generator = next((_short(one.path) for dataset in datasets for one in dataset.generators), None)
    state = next((_short(path) for one in datasets for path in one.changed_by_loading), None)
    asks = (
        f"{generator} keeps its own random generator. Check that each worker reseeds it, as in worker_init_fn, or "
        "every worker and epoch will repeat the same augmentations."
    )
    changes = (
        f"Loading changes {state}. Each worker will change a copy of its own, so check that the samples do not depend "
        "on it."
    )
    build_once = "Also build the loader once, before the loop over epochs. A new loader starts new workers."
    if _framework(case) == "lightning":
        build_once = "Also leave the Trainer's reload_dataloaders_every_n_epochs at 0."
    return {
        "handle": f"{_short(handle[0])} ({'a file' if handle[1] == 'file' else handle[1]})" if handle else "a file",
        "generator": generator or "The dataset",
        "generator_check": asks if generator else UNSEEN,
        "state_check": changes if state else UNSEEN,
        "reseed": "The worker_init_fn prevents that."
        if reseeds
        else "First reseed it from torch.initial_seed() in each worker, in a worker_init_fn or on its first sample.",
        "build_once": build_once,
        "worker_ram": units.size(case.feed.new_workers_ram) if case.feed else "",
    }


def _short(path: str | None) -> str:
    return re.sub(r'^sys\.modules\["[\w.]+"\]\.', "", path or "The dataset")


def _reseed(case: Case) -> Edit | None:
    """A worker_init_fn, where one can be added and can reach every generator."""
    needing = [record for record in case.loaders if record.dataset.workers_draw_apart is False]
    record = needing[0]
    generators, held, place = record.dataset.generators, record.dataset.held, record.origin.place
    reachable = all(one.path and not one.path.startswith("collate_fn") for one in generators)
    is_free = held and not held.worker_init and place and place.at and place.name == "DataLoader"
    if not (len(case.loaders) == 1 and reachable and is_free and len(generators) <= MOST_RESEEDED):
        return None
    assert place and place.at
    body = [line for number, one in enumerate(generators) for line in _reseeding(one, number)]
    modules = [name for name in ("sys", "numpy") if f"{name}." in "".join(body)]
    opening = [f"import {', '.join([*modules, 'torch'])}", "seed = torch.initial_seed() % 2**31"]
    opening += ["dataset = torch.utils.data.get_worker_info().dataset"] * ("dataset." in "".join(body))
    code = "def reseed(worker_id):\n" + textwrap.indent("\n".join([*opening, *body]), "    ")
    return Edit(paste=code, kind="code", where=_top_of(record, place.at.file))


def _top_of(record: LoaderRecord, file: str) -> str:
    return AT_THE_START if os.path.basename(file) == record.origin.program else IN_THE_LOADERS_FILE


def _reseeding(generator: events.Generator, number: int) -> list[str]:
    """Reseeds in place, since other objects may share the generator. Workers' own seeds differ by only 1."""
    seed = f"seed + {1000 * number}" if number else "seed"
    if generator.how.islower():
        return [f"{generator.path}.{generator.how}({seed})"]
    return [f"bits = {generator.path}.bit_generator", f"bits.state = numpy.random.{generator.how}({seed}).state"]
