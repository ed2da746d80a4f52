"""What the user asked for, and the two splits of the batch that follow from it."""

import re
import shutil
from dataclasses import dataclass

from accum_bench.audit.probe.files.programs import option_against_the_probe
from accum_bench.errors import InputError
from accum_bench.report.phrases import plural

EXAMPLE = "accum-bench audit -- python train.py --config run.yaml"
_MEANINGS = {
    "{micro_batch}": "the rows of one forward pass",
    "{accum_steps}": "the number of micro-batches in a step",
    "{ranks}": "the number of processes",
}


@dataclass(frozen=True)
class Split:
    title: str
    micro_batch: int
    accum_steps: int
    ranks: int

    @property
    def batch(self) -> int:
        return self.micro_batch * self.accum_steps * self.ranks

    def __str__(self) -> str:
        if not self.batch:
            return "with its own settings"
        on_ranks = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.accum_steps} × {plural(self.micro_batch, 'row')}{on_ranks}"


AS_IT_IS = Split("audited", 0, 0, 0)  # the only run of a command without placeholders


@dataclass(frozen=True)
class AuditOptions:
    """Without `batch` and `micro_batch`, which are then 0, the command is run once as it is."""

    command: list[str]
    batch: int
    micro_batch: int
    reference_micro_batch: int | None = None
    ranks: int | None = None
    steps: int | None = None
    timeout: float = 600

    @property
    def is_one_run(self) -> bool:
        return self.batch == self.micro_batch == 0

    @property
    def first_steps(self) -> int:
        return self.steps or 3

    @property
    def patience_s(self) -> float:
        """For the reference's steps up to the epoch's end. The other run's take longer."""
        return min(30, self.timeout / 10)

    @property
    def reference(self) -> Split:
        rows = self.reference_micro_batch or self.batch
        return Split("reference", rows, self.batch // rows, 1)

    @property
    def accumulated(self) -> Split:
        return self.on(self.ranks or 1)

    def on(self, ranks: int) -> Split:
        accum_steps = self.batch // (self.micro_batch * ranks)
        return Split("accumulated", self.micro_batch, accum_steps, ranks)

    def command_for(self, split: Split) -> list[str]:
        """Other braces, as in JSON, stay as they are."""
        pattern = re.compile("|".join(map(re.escape, _MEANINGS)))
        return [
            pattern.sub(lambda found: str(getattr(split, found[0][1:-1])), argument)
            for argument in self.command
        ]

    def require_valid(self) -> None:
        for name in ("reference_micro_batch", "ranks", "steps", "timeout"):
            require_positive(name, getattr(self, name))
        if not self.command:
            raise InputError(f"Give the training command after --, as in: {EXAMPLE}")
        if self.is_one_run:
            self._require_nothing_of_two_runs()
        else:
            self._require_numbers()
            self._require_placeholders()
        self._require_a_program()

    def _require_nothing_of_two_runs(self) -> None:
        given = [each for each in _MEANINGS if any(each in word for word in self.command)]
        if given:
            raise InputError(f"The command has {given[0]}, so it needs --batch and --micro-batch.")
        if self.ranks or self.reference_micro_batch:
            option = "--ranks" if self.ranks else "--reference-micro-batch"
            raise InputError(
                f"{option} is for two runs, with --batch, --micro-batch and placeholders. Leave it "
                "out: a single run finds its ranks and its batch by itself."
            )

    def _require_numbers(self) -> None:
        if not (self.batch and self.micro_batch):
            raise InputError(
                "Give both --batch and --micro-batch for two runs, or neither for one."
            )
        ranks = self.ranks or 1
        if self.batch % (self.micro_batch * ranks):
            on_ranks = f" on each of {ranks} ranks" if ranks > 1 else ""
            raise InputError(
                f"--batch {self.batch} does not divide into micro-batches of {self.micro_batch}"
                f"{on_ranks}. It has to be a multiple of {self.micro_batch * ranks}."
            )
        if self.batch % self.reference.micro_batch:
            raise InputError(
                f"--batch {self.batch} does not divide into micro-batches of "
                f"{self.reference_micro_batch}, which --reference-micro-batch asks for."
            )
        if ranks == 1 and self.micro_batch == self.reference.micro_batch:
            other = "--reference-micro-batch" if self.reference_micro_batch else "--batch"
            raise InputError(f"--micro-batch equals {other}, so both runs would be the same.")

    def _require_placeholders(self) -> None:
        for placeholder, meaning in _MEANINGS.items():
            is_there = any(placeholder in argument for argument in self.command)
            if not is_there and (placeholder != "{ranks}" or (self.ranks or 1) > 1):
                raise InputError(
                    f"The command lacks the placeholder {placeholder}. Put it where the command "
                    f"takes {meaning}, or leave out --batch and --micro-batch to run it as it is."
                )
            if is_there and placeholder == "{ranks}" and self.ranks is None:
                raise InputError("The command has the placeholder {ranks}, so it needs --ranks.")

    def _require_a_program(self) -> None:
        program = self.command[0]
        if shutil.which(program) is None:
            hint = ""
            if program.endswith(".py"):
                hint = f" For a script, write: python {program}"
            elif " " in program or "=" in program:
                hint = " No shell reads the command: leave it unquoted, and set variables with env."
            raise InputError(f"There is no program {program!r} to run.{hint}")
        if option := option_against_the_probe(self.command):
            raise InputError(
                f"With {option}, Python never loads the probe, which comes through "
                "PYTHONPATH and sitecustomize. Leave that option out."
            )


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 1 <= value <= 10**9:
        raise InputError(f"--{name.replace('_', '-')} has to be at least 1, not {value:g}.")
