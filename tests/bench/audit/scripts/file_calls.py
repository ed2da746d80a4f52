"""Makes the file calls that each case lists, in that case's folder, and prints what it saw."""

import errno
import json
import os
import shutil
import stat
import sys
from pathlib import Path


def write(mode):
    def call(path, text):
        with open(path, mode) as file:
            file.write(text)

    return call


def status(found):
    return [found.st_mode, found.st_size if stat.S_ISREG(found.st_mode) else None]


def publish_link(target, name):
    os.symlink(target, "next")
    os.replace("next", name)


def move(source, target):
    """Not into itself, where shutil would copy without end."""
    if not Path(os.path.realpath(target)).is_relative_to(os.path.realpath(source)):
        shutil.move(source, target)


def from_inside(folder, name):
    top = os.getcwd()
    os.chdir(folder)
    try:
        Path(name).write_text("inside")
        return os.path.relpath(os.getcwd(), top)
    finally:
        os.chdir(top)


def by_descriptor(path, _):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fchmod(descriptor, 0o750)
    finally:
        os.close(descriptor)


CALLS = {
    "write": write("w"),
    "append": write("a"),
    "update": write("r+"),
    "create": write("x"),
    "read": lambda path, _: Path(path).read_text(),
    "touch": lambda path, _: Path(path).touch(),
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: os.chmod(path, 0o700),
    "fchmod": by_descriptor,
    "utime": lambda path, _: os.utime(path, (1, 1)),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "list": lambda path, _: sorted(os.listdir(path)),
    "stat": lambda path, _: status(os.stat(path)),
    "replace": os.replace,
    "move": move,
    "copy": shutil.copy2,
    "symlink": os.symlink,
    "link": os.link,
    "publish": publish_link,
    "chdir": from_inside,
}


def outcome(name, *paths):
    try:
        return CALLS[name](*paths)
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)


def tree(folder):
    found = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            found[entry.name] = os.readlink(entry)
        else:
            content = tree(entry) if entry.is_dir() else Path(entry).read_text()
            found[entry.name] = [entry.stat().st_mode, content]
    return found


if __name__ == "__main__":
    top, seen = os.getcwd(), []
    for number, calls in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        os.chdir(os.path.join(top, str(number), "case"))
        seen.append([[outcome(*call) for call in calls], tree(".")])
    Path(sys.argv[2].replace("RUN", os.environ.get("ACCUM_BENCH_PROBE", ""))).write_text(
        json.dumps(seen)
    )
