"""The cluster's one node: an emulated guest, so that the kubelet touches nothing of the host's."""

import json
import lzma
import os
import re
import shutil
import sys
from pathlib import Path

from control_plane import HOME, HOST, PROGRAMS, TOOLS, daemon, kubeconfig
from support import BINARY, DEPLOY, ROOT, WORK, run

PACKAGES = TOOLS / "node"
DISK = HOME / "disk"
MODULES = "virtio_pci virtio_blk virtio_net 9pnet_virtio 9p crc32c_generic ext4 overlay veth fuse nfsd nfsv4"
NODE_PROGRAMS = [
    PROGRAMS / "kubelet",
    *(PACKAGES / "usr/bin" / name for name in ("containerd", "containerd-shim-runc-v2", "ctr")),
    *(PACKAGES / "usr/sbin" / name for name in ("runc", "exportfs", "rpc.mountd", "rpc.nfsd")),
    *(Path("/usr/bin") / name for name in ("mount", "umount")),
]
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "runtimeRequestTimeout": "10m",
    # Measuring disks costs an emulated core much time.
    "localStorageCapacityIsolation": False,
}
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
cni.bin_dir = "/cni"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": "10.0.2.128/25", "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def write(target, text):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)


def add_program(program, directory, root=DISK):
    put(program, root / directory / program.name)
    search = f"{PACKAGES}/lib/x86_64-linux-gnu:{PACKAGES}/usr/lib/x86_64-linux-gnu"
    needs = run("ldd", program, env=os.environ | {"LD_LIBRARY_PATH": search}, check=False).stdout
    for library in re.findall(r"(/\S+) \(0x", needs):
        put(library, root / library.removeprefix(str(PACKAGES)).lstrip("/"))


def import_image(name, root, *settings):
    run("tar", "-cf", HOME / "image.tar", "-C", root, ".")
    run("podman", "import", *(f"--change={setting}" for setting in settings), HOME / "image.tar", name)


def save_images():
    """`foreread` is the Dockerfile's. `my-trainer` has busybox and the command, but no Python."""
    pause, trainer = HOME / "pause", HOME / "trainer"
    put(PACKAGES / "bin/busybox", pause / "sleep")
    import_image("localhost/pause", pause, 'ENTRYPOINT ["/sleep", "infinity"]')

    shutil.copytree(WORK / "base", trainer, symlinks=True)
    put(PACKAGES / "bin/busybox", trainer / "usr/bin/busybox")
    run("chroot", trainer, "/usr/bin/busybox", "--install", "-s", "/usr/bin")
    for name in "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2":
        put(f"/lib/x86_64-linux-gnu/{name}", trainer / "lib/x86_64-linux-gnu" / name)
    for program in BINARY, Path("/usr/bin/mountpoint"):
        add_program(program, "usr/bin", trainer)
    put(DEPLOY / "tests/train.py", trainer / "job/train.py")
    shutil.copytree(ROOT / "python/foreread", trainer / "job/foreread")
    import_image("localhost/my-trainer", trainer, "ENV PATH=/usr/bin:/python/bin")

    # The name that a kubelet reads into the manifests' short one.
    short = "docker.io/library/foreread:0.1.0"
    run("podman", "tag", "foreread:0.1.0", short)
    (DISK / "images").mkdir()
    for number, name in enumerate(["localhost/pause", "localhost/my-trainer", short]):
        run("podman", "save", "--output", DISK / f"images/{number}.tar", name)


def add_init(root):
    put(PACKAGES / "bin/busybox", root / "bin/busybox")
    put(Path(__file__).with_name("init"), root / "init")


def make_initrd(release):
    root = HOME / "initrd"
    add_init(root)
    (root / "modules").mkdir()
    needs = run("modprobe", "-d", PACKAGES, "-S", release, "--show-depends", "--all", *MODULES.split()).stdout
    for number, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", needs))):
        (root / f"modules/{number:02}.ko").write_bytes(lzma.decompress(Path(module).read_bytes()))
    run("sh", "-c", "find . | cpio --create --format newc >../initrd.cpio", cwd=root)


def make_disk(export):
    add_init(DISK)
    for program in NODE_PROGRAMS:
        add_program(program, "opt")
    add_program(PACKAGES / "sbin/mount.nfs", "sbin")
    for plugin in "host-local", "loopback", "ptp":
        add_program(PACKAGES / "usr/lib/cni" / plugin, "cni")
    put(PACKAGES / "etc/netconfig", DISK / "etc/netconfig")
    write(DISK / "etc/kubelet.yaml", json.dumps(KUBELET))
    write(DISK / "etc/kubeconfig.yaml", kubeconfig(HOST))
    write(DISK / "etc/containerd/config.toml", CONTAINERD)
    write(DISK / "etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
    run("cp", "--archive", export, DISK / "export")
    save_images()
    run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", DISK, HOME / "disk.img", "8G")


def start(export):
    """The node has `export` at /mnt/nas, over NFS with root_squash, and this Python at /python."""
    [release] = os.listdir(PACKAGES / "lib/modules")
    make_initrd(release)
    make_disk(export)
    options = {
        "-accel": "tcg",
        # NumPy needs x86-64-v2.
        "-cpu": "Nehalem",
        # With two cores, QEMU 7.2 at times crashes a kernel that patches its own code.
        "-smp": "1",
        "-m": "4G",
        "-display": "none",
        "-monitor": "none",
        "-serial": "stdio",
        "-nic": "user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:127.0.0.1:10250-:10250",
        "-drive": "file=disk.img,format=raw,if=virtio,cache=unsafe",
        "-virtfs": f"local,path={sys.prefix},mount_tag=python,security_model=none,readonly=on",
        "-kernel": PACKAGES / f"boot/vmlinuz-{release}",
        "-initrd": "initrd.cpio",
        "-append": "console=ttyS0 quiet panic=-1 mitigations=off apparmor=0",
    }
    return daemon("qemu-system-x86_64", "-no-reboot", *(word for pair in options.items() for word in pair))
