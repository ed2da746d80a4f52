"""One specimen on one case, judged by the verifier and by the two checks that people use now."""

import torch

from accum_impls import split
from accum_impls.verify import Verdict, check
from accum_impls.verify._cases.case import Case
from accum_impls.verify._cases.runner import build
from accum_impls.verify._examination import examine
from accum_impls.verify._layout import Layout
from accum_impls.verify._precision import Gradient, autocast
from accum_impls.verify._session import Session
from accum_impls.verify._subject import Subject
from studies.calibration import hidden
from studies.calibration.catalogue import BY_NAME
from studies.calibration.records import Trial


def run_trial(name: str, case: Case, parallel: str = "ddp") -> Trial:
    torch.set_num_threads(1)
    specimen = BY_NAME[name]
    subject, layouts = build(specimen.strategy, case, "cpu", parallel)
    subject = specimen.alter(subject) if specimen.alter else subject
    if specimen.alter is hidden.equal_counts:
        layouts = [Layout(layouts[0].parts, [split(layouts[0].parts[0], 2)])]
    if specimen.through_check:
        layouts = layouts[:1]
    verdict = _checked(subject, layouts[0]) if specimen.through_check else examine(subject, layouts)
    flags = [
        flag for rank in subject.control.gather(_usual_checks(subject, layouts)) for flag in rank
    ]
    return Trial(
        specimen=name,
        true_cause=specimen.cause or "",
        ranks=case.ranks,
        parallel=parallel if case.ranks > 1 else "",
        precision=case.precision,
        k=max(len(rank) for window in case.windows for rank in window),
        verdict=verdict.verdict,
        cause=verdict.cause or "",
        assert_close_flags=any(close for close, _ in flags),
        norm_flags=any(norm for _, norm in flags),
        replay="" if verdict.cause == specimen.cause else case.code,
    )


def _checked(subject: Subject, layout: Layout) -> Verdict:
    with autocast(subject.autocast, subject.device):
        return check(
            subject.strategy,
            subject.model,
            layout.parts[0],
            subject.objective,
            split=lambda _: layout.micro_batches,
            reference=subject.reference,
        )


def _usual_checks(subject: Subject, layouts: list[Layout]) -> list[tuple[bool, bool]]:
    """Both compare with the full batch in the same precision, and see every window and rank."""
    twin = subject.as_it_is()
    full_batches = [twin.full_batch(layout).gradient for layout in layouts]
    session, flags = Session(twin), []
    for layout, full in zip(layouts, full_batches, strict=True):
        while True:
            got = {n: g / session.loss_scale for n, g in session.accumulate(layout).items()}
            if all(subject.control.gather(bool(_norm(got).isfinite()))) or session.loss_scale <= 1:
                break
            session.loss_scale /= 2
        flags.append(
            (_is_not_close(got, full), not abs(_norm(got) - _norm(full)) <= 0.1 * _norm(full))
        )
    return flags


def _is_not_close(got: Gradient, full: Gradient) -> bool:
    try:
        torch.testing.assert_close(got, full)
    except AssertionError:
        return True
    return False


def _norm(gradient: Gradient) -> torch.Tensor:
    return torch.nn.utils.get_total_norm(gradient.values())
