"""Ordinary ways to change files. `python ways.py NAME...` tries each in the folder of its name.

It prints what the program then sees there, which must be what plain Python sees.
"""

import hashlib
import json
import os
import sqlite3
import sys
import traceback
from pathlib import Path

IMPORTS = """
import bz2, csv, dbm.dumb, fileinput, glob, gzip, json, logging.handlers, lzma, mmap, os, pickle
import shutil, socket, sqlite3, subprocess, tarfile, tempfile, threading, zipfile
from pathlib import Path

def fails(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return
    raise AssertionError(f"{function} did not raise {error}")

def sh(command):
    subprocess.run(command, shell=True, check=True)
"""

# Each entry is the source, and the new files that stay.
IN_PYTHON = {
    "write": ("open('a', 'w').write('new')", []),
    "append": ("open('a', 'a').write('new')", []),
    "update": ("open('a', 'r+b').write(b'N')", []),
    "bytes_name": ("open(b'a', 'wb').write(b'new')", []),
    "keywords": ("open(file='a', mode='w').write('new'); os.rename(src='b', dst='d/x')", []),
    "opener": ("open('a', 'w', opener=os.open).write('new')", []),
    "exclusive": ("fails(FileExistsError, open, 'a', 'x'); open('n', 'x').close()", ["n"]),
    "descriptor": ("os.write(os.open('a', os.O_WRONLY | os.O_TRUNC), b'new')", []),
    "path_write": ("Path('a').write_text('new'); Path('b').write_bytes(b'new')", []),
    "path_remove": ("Path('a').unlink(); Path('empty').rmdir()", []),
    "path_rename": ("Path('a').rename('n'); Path('b').replace('d/x')", []),
    "touch": ("Path('a').touch(); Path('n').touch()", ["n"]),
    "truncate": ("os.truncate('a', 2); os.truncate('b', 0)", []),
    "mmap": ("f = open('a', 'r+b'); mmap.mmap(f.fileno(), 0)[0] = 88", []),
    "chmod": ("os.chmod('a', 0o600); assert os.stat('a').st_mode & 0o777 == 0o600", []),
    "chmod_remove": ("os.chmod('a', 0o600); os.remove('a')", []),
    "utime_write": ("os.utime('a'); open('a', 'w').write('new')", []),
    "remove_rewrite": ("os.remove('a'); open('a', 'x').write('new')", []),
    "remove_twice": ("os.remove('a'); fails(FileNotFoundError, os.remove, 'a')", []),
    "through_link": ("open('to_a', 'w').write('new'); open('to_d/x', 'a').write('new')", []),
    "through_new_link": ("os.symlink('a', 'n'); open('n', 'w').write('new')", ["n"]),
    "through_hard_link": ("os.link('a', 'n'); os.remove('a'); open('n', 'a').write('new')", []),
    "dots": ("open('d/e/../../a', 'w').write('new'); os.remove('to_d/../b')", []),
    "new_in_linked_folder": ("open('to_d/n', 'w').write('new')", ["d/n"]),
    "repoint_link": ("os.unlink('to_d'); os.symlink('d/e', 'to_d'); open('to_d/y', 'w')", []),
    "replace_link": ("os.symlink('b', 'n'); os.replace('n', 'to_a')", []),
    "rename_link": ("os.rename('to_a', 'n'); assert open('n').read() == 'old a'", []),
    "atomic": ("Path('n').write_text('new'); os.replace('n', 'a')", []),
    "atomic_new": ("Path('t').write_text('new'); os.replace('t', 'n')", ["n"]),
    "from_temp": ("f, t = tempfile.mkstemp(); os.write(f, b'new'); shutil.move(t, 'a')", []),
    "named_temp": (
        "with tempfile.NamedTemporaryFile(dir='.', delete=False) as f: f.write(b'new')\n"
        "os.replace(f.name, 'a')",
        [],
    ),
    "temp_folder": ("with tempfile.TemporaryDirectory(dir='.') as t: open(t + '/x', 'w')", []),
    "backup": ("os.rename('a', 'a.bak'); open('a', 'w').write('new')", []),
    "backup_append": ("os.rename('a', 'a.bak'); open('a.bak', 'a').write('new')", []),
    "swap": ("os.rename('a', 't'); os.rename('b', 'a'); os.rename('t', 'b')", []),
    "into_new_folder": ("os.mkdir('n'); shutil.move('a', 'n')", []),
    "into_new_folder_remove": ("os.mkdir('n'); os.rename('a', 'n/a'); shutil.rmtree('n')", []),
    "rename_folder": ("os.rename('d', 'n'); os.mkdir('d'); open('d/x', 'w').write('new')", []),
    "staged_folder": (
        "os.mkdir('t'); open('t/x', 'w').write('new'); open('t/n', 'w').write('new')\n"
        "shutil.rmtree('d'); os.rename('t', 'd')",
        ["d/n"],
    ),
    "rmtree": ("shutil.rmtree('d'); assert not os.path.exists('d/e/y')", []),
    "rmtree_remake": (
        "shutil.rmtree('d'); os.makedirs('d/e/n'); os.chdir('d/e/n'); open('z', 'w').write('new')",
        ["d/e/n/z"],
    ),
    "file_to_folder": ("os.remove('a'); os.mkdir('a'); open('a/x', 'w').write('new')", []),
    "link_to_folder": ("os.remove('to_d'); os.mkdir('to_d'); assert not os.listdir('to_d')", []),
    "folder_to_file": ("shutil.rmtree('d'); open('d', 'w').write('new')", []),
    "glob_remove": ("for p in glob.glob('d/**/?', recursive=True)[::-1]: os.remove(p) "
                    "if os.path.isfile(p) else os.rmdir(p)", []),
    "removedirs": ("os.remove('d/e/y'); os.removedirs('d/e')", []),
    "errors": (
        "fails(OSError, os.rmdir, 'd'); fails(IsADirectoryError, os.remove, 'd')\n"
        "fails(FileNotFoundError, open, 'no/x', 'w'); fails(FileExistsError, os.mkdir, 'd')\n"
        "fails(IsADirectoryError, os.rename, 'a', 'd'); fails(OSError, os.rename, 'empty', 'd')\n"
        "fails(OSError, os.rename, 'd', 'd/e/n'); fails(FileNotFoundError, os.rename, 'a', 'no/a')",
        [],
    ),
    "folder_descriptor": (
        "d = os.open('d', os.O_RDONLY); os.unlink('e/y', dir_fd=d)\n"
        "os.write(os.open('x', os.O_WRONLY, dir_fd=d), b'N'); os.rename('a', 'x2', dst_dir_fd=d)",
        [],
    ),
    "copy": ("shutil.copy('a', 'b'); shutil.copy2('a', 'd/x'); shutil.copy('a', 'n')", ["n"]),
    "copytree": ("shutil.copytree('d/e', 'd', dirs_exist_ok=True)", ["d/y"]),
    "formats": ("pickle.dump(1, open('a', 'wb')); json.dump(2, open('b', 'w'))", []),
    "compressors": (
        "gzip.GzipFile('a', 'w', mtime=0).close(); bz2.open('b', 'w').close()\n"
        "lzma.open('d/x', 'w').close()",
        [],
    ),
    "archives": ("zipfile.ZipFile('a', 'w').close(); tarfile.open('b', 'w').close()", []),
    "extract": (
        "with zipfile.ZipFile('n', 'w') as z: z.writestr('a', 'new'); z.extractall()\n"
        "os.remove('n')",
        [],
    ),
    "in_place": ("for line in fileinput.input('a', inplace=True): print(line.upper())", []),
    "rotating_log": ("logging.handlers.RotatingFileHandler('a', backupCount=2).doRollover()", []),
    "sqlite": (
        "c = sqlite3.connect('db'); c.execute('insert into t values (2)'); c.commit(); c.close()",
        [],
    ),
    "thread": ("t = threading.Thread(target=os.remove, args=['a']); t.start(); t.join()", []),
    "fork": ("os.waitpid(os.fork() or (os.remove('a'), os._exit(0)), 0)", []),
    "fifo_and_socket": (
        "os.mkfifo('n'); f = os.open('n', os.O_RDWR); os.write(f, b'x'); assert os.read(f, 1)\n"
        "s = socket.socket(socket.AF_UNIX); s.bind('s'); s.listen()\n"
        "socket.socket(socket.AF_UNIX).connect('s'); os.remove('n'); os.remove('s')",
        [],
    ),
    "devices": ("open('/dev/null', 'w').write('x')", []),
    "new_for_a_program": ("open('n', 'w').write('new'); sh('grep -q new n')", ["n"]),
}  # fmt: skip

IN_PROGRAMS = {
    "redirect": ("sh('echo new > a; echo new >> b; echo new > n')", ["n"]),
    "tee": ("sh('echo new | tee a | tee -a b > /dev/null')", []),
    "rm": ("sh('rm -rf d a && test ! -e d && test ! -f a && ! ls | grep -x a')", []),
    "rm_remake": ("sh('rm -r d && mkdir -p d/e && echo new > d/x && echo new > d/n')", ["d/n"]),
    "rm_glob": ("sh('rm -r d/* && test -z \"$(ls d)\"')", []),
    "find_delete": ("sh('find d -type f -delete')", []),
    "cp": ("sh('cp a b && cp -r d n')", ["n/e/y", "n/x"]),
    "mv": ("sh('mv a a.bak && echo new > t && mv t b && grep -q old a.bak')", []),
    "mv_folder": ("sh('mv d n && grep -q old n/e/y')", []),
    "sed": ("sh('sed -i s/old/new/ a && grep -q new a')", []),
    "ln": ("sh('ln -sfn d/e to_d && test -f to_d/y')", []),
    "truncate_chmod": ("sh('truncate -s 1 a && chmod 600 b && touch d/x')", []),
    "both_sides": ("open('a', 'w').write('new'); sh('grep -q new a && rm a && mkdir n'); "
                   "os.rmdir('n')", []),
}  # fmt: skip

WAYS = IN_PYTHON | IN_PROGRAMS


def prepare(root, names):
    for name in names:
        folder = Path(root, name)
        (folder / "d/e").mkdir(parents=True)
        (folder / "empty").mkdir()
        for file in ("a", "b", "d/x", "d/e/y"):
            (folder / file).write_text(f"old {file}")
        (folder / "to_a").symlink_to("a")
        (folder / "to_d").symlink_to("d")
    if "sqlite" in names:
        database = sqlite3.connect(Path(root, "sqlite/db"))
        database.executescript("create table t (x); insert into t values (1)")
        database.close()


def contents(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink():
                content = f"link to {path.readlink()}"
            else:
                content = "folder" if path.is_dir() else hashlib.md5(path.read_bytes()).hexdigest()
            found[str(path.relative_to(folder))] = content
    return found


def try_all(names):
    root, seen = Path.cwd(), {}
    for name in names:
        os.chdir(root / name)
        try:
            exec(IMPORTS + WAYS[name][0], scope := {})
            scope.clear()
            seen[name] = contents(root / name)
        except Exception:
            seen[name] = traceback.format_exc()
    os.chdir(root)
    return seen


if __name__ == "__main__":
    print(json.dumps(try_all(sys.argv[1:])))
