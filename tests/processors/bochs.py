"""Boots Linux on Bochs's Skylake-X, with replay.py as its first process, and prints the console.

    python bochs.py KERNEL MODULE RECORDING INSTRUCTION_SET

The guest has a copy of this Python, so it runs the very module that is installed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPLAY = Path(__file__).with_name("replay.py")
BOOT_FILES = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")
MOST_SECONDS = 1200
MACHINE = """
megs: 256
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
clock: sync=none
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
display_library: term
speaker: enabled=0
sound: driver=dummy
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
log: bochs.log
panic: action=fatal
"""
KERNEL_OPTIONS = (
    "console=ttyS0,115200 quiet mitigations=off nokaslr cryptomgr.notests",
    # Bochs misstates the size of the compact state, and Linux would then switch AVX off.
    "noxsaves clearcpuid=xsavec,pku",
    # When the first process ends, a triple fault ends Bochs.
    "panic=-1 reboot=triple",
)


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def fill_root(root, module, recording):
    """With this Python, the parts of its library that replay.py imports, and what they link."""
    listing = (
        f"import sys; sys.path.append({str(REPLAY.parent)!r}); import replay, encodings.ascii\n"
        "for each in sys.modules.values(): print(getattr(each, '__file__', ''))"
    )
    python = Path(sys.executable).resolve()
    imported = output_of(python, "-BIS", "-c", listing, text=True).splitlines()
    files = [Path(name) for name in imported if name]
    for file in files:
        copy(file, root / file.relative_to("/"))
    binaries = [python, module, *(file for file in files if file.suffix == ".so")]
    for name, path in re.findall(r"\t(?:(\S+) => )?(/\S+)", output_of("ldd", *binaries, text=True)):
        copy(path, root / "lib" / name if name else root / path[1:])
    for source, name in ((python, "python"), (module, "_cpu.so"), (recording, "recording")):
        copy(source, root / name)


def make_disc(folder, kernel, instruction_set):
    root, disc = folder / "root", folder / "disc"
    for source in BOOT_FILES:
        copy(source, disc / Path(source).name)
    copy(kernel, disc / "linux")
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = output_of("cpio", "--quiet", "-o", "-H", "newc", cwd=root, input=names.encode())
    (disc / "initrd").write_bytes(archive)
    environment = f"PYTHONHOME={sys.base_prefix} PYTHONHASHSEED=0 LD_LIBRARY_PATH=/lib"
    init = f"rdinit=/python -- -S {REPLAY} /./_cpu.so /recording {instruction_set}"
    options = " ".join([*KERNEL_OPTIONS, environment, init])
    (disc / "isolinux.cfg").write_text(f"default /linux initrd=/initrd {options}\n")
    booting = "-b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table"
    output_of("genisoimage", "-quiet", "-o", folder / "boot.iso", *booting.split(), disc)


def main(kernel, module, recording, instruction_set):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fill_root(folder / "root", module, recording)
        make_disc(folder, kernel, instruction_set)
        (folder / "bochsrc").write_text(MACHINE)
        # Debian's build starts in its debugger, and returns to it at a triple fault.
        (folder / "commands").write_text("continue\nquit\n")
        done = subprocess.run(
            ["bochs-bin", "-q", "-f", "bochsrc", "-rc", "commands"],
            cwd=folder,
            env=os.environ | {"TERM": "vt100"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=MOST_SECONDS,
        )
        console = folder / "console"
        sys.stdout.buffer.write(console.read_bytes() if console.exists() else done.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
