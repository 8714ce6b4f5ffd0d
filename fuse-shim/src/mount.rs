//! Makes a mount that no one serves yet. It lives for as long as any process holds its descriptor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use fuser::{InitFlags, KernelConfig, MountOption, SessionACL};

/// Lets page faults and releases of many readers wait at once. The kernel's default is 12 of 16.
const MAX_BACKGROUND: u16 = 1024;
/// The most that the kernel sends in one request.
pub(crate) const MAX_WRITE: u32 = 1 << 20;

pub struct MountOptions {
    /// The mount's type is `fuse.` and this.
    pub subtype: &'static str,
    /// What the mount table shows as the device.
    pub device_name: String,
    pub read_only: bool,
    pub no_exec: bool,
    pub allow_other: bool,
    /// The kernel checks modes itself, for a server that cannot act as its callers.
    pub kernel_checks_modes: bool,
    /// 0 for no passthrough, and 2 where its files are on a stacked file system such as overlayfs.
    pub backing_depth: u32,
}

/// All that a server needs to take over a mount.
pub struct Connection {
    pub device: OwnedFd,
    /// The protocol's feature bits that both sides agreed on.
    pub features: u64,
}

impl Connection {
    /// Makes a server recover as it must before Linux 6.9.
    pub fn forgo_resending(&mut self) {
        self.features &= !InitFlags::FUSE_HAS_RESEND.bits();
    }
}

pub(crate) fn wanted_features() -> InitFlags {
    InitFlags::FUSE_DO_READDIRPLUS
        | InitFlags::FUSE_READDIRPLUS_AUTO
        | InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_ATOMIC_O_TRUNC
        | InitFlags::FUSE_DONT_MASK
        | InitFlags::FUSE_FLOCK_LOCKS
        | InitFlags::FUSE_POSIX_LOCKS
        | InitFlags::FUSE_AUTO_INVAL_DATA
        | InitFlags::FUSE_HANDLE_KILLPRIV
        | InitFlags::FUSE_HANDLE_KILLPRIV_V2
        | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
}

/// Asks for each of `features` that the kernel offers.
pub(crate) fn request(config: &mut KernelConfig, features: InitFlags) -> InitFlags {
    features.iter().filter(|&feature| config.add_capabilities(feature).is_ok()).collect()
}

struct Handshake {
    backing_depth: u32,
    agreed: Arc<OnceLock<InitFlags>>,
}

impl fuser::Filesystem for Handshake {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut agreed = request(config, wanted_features());
        if self.backing_depth > 0 && config.set_max_stack_depth(self.backing_depth).is_ok() {
            agreed |= request(config, InitFlags::FUSE_PASSTHROUGH);
        }
        agreed |= config.capabilities() & (InitFlags::FUSE_HAS_RESEND | InitFlags::FUSE_HAS_EXPIRE_ONLY);
        // Each of these only tunes speed, so a refusal is no error.
        let _ = config.set_max_write(MAX_WRITE);
        let _ = config.set_max_background(MAX_BACKGROUND);
        let _ = config.set_congestion_threshold(MAX_BACKGROUND);
        let _ = self.agreed.set(agreed);
        Ok(())
    }
}

/// Mounts directly as root, and otherwise through `fusermount3`. The caller unmounts.
pub fn mount(mountpoint: &Path, options: &MountOptions) -> io::Result<Connection> {
    mount_with(mountpoint, options, Some(MountOption::NoAtime)).or_else(|error| {
        // Ubuntu 25.04's AppArmor profile for fusermount3 lists the flags that it allows, and lacks this one.
        let is_denied = error.to_string().contains("Permission denied");
        if is_denied { mount_with(mountpoint, options, None) } else { Err(error) }
    })
}

fn mount_with(
    mountpoint: &Path,
    options: &MountOptions,
    atime: Option<MountOption>,
) -> io::Result<Connection> {
    let mut config = fuser::Config::default();
    config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    config.mount_options = vec![
        MountOption::FSName(options.device_name.clone()),
        MountOption::CUSTOM(format!("subtype={}", options.subtype)),
        MountOption::NoDev,
        MountOption::NoSuid,
    ];
    config.mount_options.extend(atime);
    config.mount_options.extend(options.no_exec.then_some(MountOption::NoExec));
    config.mount_options.extend(options.read_only.then_some(MountOption::RO));
    config.mount_options.extend(options.kernel_checks_modes.then_some(MountOption::DefaultPermissions));
    let agreed = Arc::new(OnceLock::new());
    let handshake = Handshake { backing_depth: options.backing_depth, agreed: agreed.clone() };
    let session = fuser::Session::new(handshake, mountpoint, &config)?;
    let device = session.as_fd().try_clone_to_owned()?;
    // Dropping the session would unmount. Its own descriptor is pointed elsewhere, so that closing
    // `device` ends the connection.
    let retired = crate::kernel::redirect(session.as_fd(), std::fs::File::open("/dev/null")?.as_fd());
    std::mem::forget(session);
    retired?;
    Ok(Connection { device, features: agreed.get().map_or(0, InitFlags::bits) })
}
