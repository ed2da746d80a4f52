"""Text made from the drivers' own source: stand-alone scripts, and work-arounds to copy."""

import ast
import pprint
import re
import textwrap
from collections import defaultdict
from importlib import resources

from accum_bench.frameworks.catalogue import FRAMEWORKS
from accum_bench.survey.catalogue import ENVIRONMENT
from accum_bench.survey.records import Entrant, Model, TinyModel
from accum_bench.workloads.head_names import HEADS

_TO_COPY = re.compile(r"^ *# copy:\n(.*?)^ *# end$", re.MULTILINE | re.DOTALL)
_SCRIPT = '''"""Does {framework}'s gradient accumulation equal the full batch? It runs on a CPU.

    {command}

The scenarios are equal, ragged, short_window and masked. For two ranks, start it with
torchrun --standalone --nproc-per-node 2 in place of python. Written by accum-bench survey.
"""

import os

os.environ.update({environment})

{imports}

SEEN_WITH = {versions}
AUTO_CLASS, MODEL_TYPE, HEAD = {recipe}
SETTINGS = {settings}

{body}


if __name__ == "__main__":
    scenario = sys.argv[1] if len(sys.argv) > 1 else {scenario!r}
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
    model = build_model(AUTO_CLASS, MODEL_TYPE, SETTINGS)
    rows, full = make_rows(model, HEAD, scenario), copy.deepcopy(model)
    earlier = (len(rows) - 1) // (MICRO_BATCH * K * RANKS)
    full(**default_collate(rows[earlier * MICRO_BATCH * K * RANKS :])).loss.backward()

    witness = Witness(model, judged_step=earlier + 1)
    accumulated = train(Run(model, witness, rows){options})
    if len(witness.windows) <= witness.judged_step:
        print(f"{{scenario}}: the last window got no optimizer step")
    else:
        used = {{name: p.grad for name, p in full.named_parameters() if p.grad is not None}}
        right, got = (torch.cat([g[name].flatten() for name in used]) for g in (used, accumulated))
        error, size = (got - right).norm() / right.norm(), got.norm() / right.norm()
        print(f"{{scenario}}: relative error {{error:.3g}}, size x {{size:.4g}} the full batch's")
'''
_MAIN_IMPORTS = ["import copy", "import sys", "from torch.utils.data import default_collate"]


def script_name(entrant: Entrant, number: int, model: Model) -> str:
    parts = entrant.framework, entrant.version, entrant.variant.replace(" ", ""), model.name
    name = "-".join(filter(None, parts)).lower()
    plain = re.sub(r"[^a-z0-9_.-]", "_", name)
    return f"{plain[:120]}.py" if plain == name else f"{plain[:120]}-{number}.py"


def script(entrant: Entrant, model: Model, tiny: TinyModel, scenario: str, ranks: int) -> str:
    """Without an argument it shows `scenario`. Stored text enters it only as literals."""
    imports, bodies = list(_MAIN_IMPORTS), []
    for name in ("harness.py", f"with_{entrant.framework}.py"):
        source = _source(name)
        found = _imports_in(source)
        imports += [line for line in map(ast.unparse, found) if "accum_bench" not in line]
        bodies.append("\n".join(source.splitlines()[found[-1].end_lineno :]).strip())
    options = dict(FRAMEWORKS[entrant.framework].variants)[entrant.variant]
    start = "python" if ranks == 1 else "torchrun --standalone --nproc-per-node 2"
    return _SCRIPT.format(
        framework=FRAMEWORKS[entrant.framework].title,
        command=f"{start} THIS_FILE [SCENARIO]",
        environment=", ".join(f"{name}={value!r}" for name, value in ENVIRONMENT.items()),
        imports=_in_order([line for line in imports if line != "import os"]),
        versions=repr(entrant.versions),
        recipe=repr((HEADS[model.head][0], model.model_type, model.head))[1:-1],
        settings=_literal(tiny.settings),
        body="\n\n\n".join(bodies),
        scenario=scenario,
        options="".join(f", {name}={value!r}" for name, value in options.items()),
    )


def workaround_text(name: str) -> tuple[str, str]:
    """What it does, and the lines to copy."""
    source = _source(f"workarounds/{name}.py")
    sources = ([_source("workarounds/shares.py")] if "shares(" in source else []) + [source]
    parts = (textwrap.dedent(part).strip() for each in sources for part in _TO_COPY.findall(each))
    code = "\n\n\n".join(parts)
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    imports = [
        line
        for node in (node for each in sources for node in _imports_in(each))
        if "accum_bench" not in (line := ast.unparse(node))
        and used & {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    ]
    does = " ".join((ast.get_docstring(ast.parse(source)) or "").split())
    return does, f"{_in_order(imports)}\n\n\n{code}".strip()


def _imports_in(source: str) -> list[ast.Import | ast.ImportFrom]:
    return [
        each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)
    ]


def _in_order(imports: list[str]) -> str:
    plain, names = set(), defaultdict[str, set[str]](set)
    for line in imports:
        start, _, imported = line.partition(" import ")
        if imported:
            names[start] |= set(imported.split(", "))
        else:
            plain.add(line)
    joined = [f"{start} import {', '.join(sorted(each))}" for start, each in names.items()]
    return "\n".join(sorted(plain) + sorted(joined))


def _literal(settings: object) -> str:
    text = pprint.pformat(settings, width=88, compact=True).replace("\n", "\n" + " " * 11)
    return re.sub(r"(?<=[ \[-])inf(?=[,\]}])", 'float("inf")', text)


def _source(name: str) -> str:
    return (resources.files("accum_bench.frameworks") / name).read_text(encoding="utf-8")
