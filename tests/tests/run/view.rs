//! What a job sees: its sources, with their flags and their local mounts, in a container too.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use foreread_tests::{Account, Nas, Site, Tmpfs, binary, eventually, fail_newer_calls, names, run, succeed};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

use crate::job::{Job, MEMBER, TEAM, both_forms, is_cache_free, run_on, site_with_file};

fn restrict(site: &Site, flags: MountFlags) {
    mount_remount(&site.source, MountFlags::BIND | flags, "").unwrap();
}

#[test]
#[ignore = "needs root"]
fn the_sources_flags_hold() {
    let site = Site::slow(Default::default());
    site.put("tool", b"#!/bin/sh\n");
    fs::set_permissions(site.behind("tool"), Permissions::from_mode(0o755)).unwrap();
    let tool = |mut command: Command| run(command.args(["--", "sh", "-c", r#""$DATA/tool""#])).status.code();
    assert_eq!(both_forms(&site).map(|run| tool(run())), [Some(0); 2]);
    restrict(&site, MountFlags::NOEXEC);
    assert_eq!(both_forms(&site).map(|run| tool(run())), [Some(126); 2]);

    restrict(&site, MountFlags::RDONLY);
    let script = r#"grep -F "$SOURCE fuse.foreread" /proc/self/mounts | cut -d ' ' -f 4"#;
    assert!(succeed(run_on(&site).args(["--", "sh", "-c", script])).starts_with("ro,"));
}

#[test]
#[ignore = "needs root"]
fn a_local_mount_below_the_source_stays_itself() {
    let site = Site::slow(Default::default());
    site.put("deep/local/.keep", b"");
    let local = site.source.join("deep/local");
    let _outer = Tmpfs::mount(&local, "size=1m");
    // As under systemd.
    mount_change(&local, MountPropagationFlags::SHARED).unwrap();
    let _inner = Tmpfs::mount(&local.join("inner"), "size=1m");
    let _service = UnixListener::bind(local.join("inner/socket")).unwrap();
    let mut on_old_kernel = run_on(&site);
    fail_newer_calls(&mut on_old_kernel, libc::ENOSYS);
    for mut command in [run_on(&site), on_old_kernel] {
        let job = Job::start(&mut command);
        let seen_by_job = format!("/proc/{}/root{}/inner/socket", job.ask("echo $$"), local.display());
        UnixStream::connect(seen_by_job).unwrap();
        assert_eq!(job.ask(r#"stat -f -c %T "$SOURCE/deep" "$SOURCE/deep/local" | xargs"#), "fuseblk tmpfs");
        job.finish();
        assert!(local.join("inner/socket").exists());
    }
}

#[test]
#[ignore = "needs root"]
fn in_a_rootless_container_another_users_directory_takes_a_file() {
    let site = Site::local();
    site.put("train/file", b"");
    site.put("outputs/log", b"");
    for (name, mode) in [("outputs", 0o777), ("outputs/log", 0o666), ("train", 0o755)] {
        chown(site.behind(name), Some(MEMBER.id), Some(TEAM)).unwrap();
        fs::set_permissions(site.behind(name), Permissions::from_mode(mode)).unwrap();
    }
    let script =
        "echo saved >outputs/last; echo line >>outputs/log; touch train/new 2>/dev/null || echo refused";
    let mut command = Command::new("unshare");
    command.arg("-Urm").arg(binary()).arg("run").arg(&site.source).arg("--cache-dir").arg(&site.cache);
    assert_eq!(succeed(command.args(["--", "sh", "-ec", script]).current_dir(&site.source)), "refused\n");
    assert_eq!(fs::read(site.behind("outputs/last")).unwrap(), b"saved\n");
    assert_eq!(fs::read(site.behind("outputs/log")).unwrap(), b"line\n");
}

#[test]
#[ignore = "needs root"]
fn a_containers_root_needs_only_sys_admin_and_its_other_users_are_told_why_they_cannot_mount() {
    let site = site_with_file();
    let inside = |container: &[&str]| {
        let mut command = Command::new(container[0]);
        command
            .args(&container[1..])
            .arg(binary())
            .arg("run")
            .arg(&site.source)
            .arg("--cache-dir")
            .arg(&site.cache);
        let output = run(command.args(["--", "cat"]).arg(site.source.join("train/file")));
        assert!(is_cache_free(&site));
        String::from_utf8(output.stderr).unwrap()
    };
    let said = inside(&["setpriv", "--bounding-set=-all,+sys_admin", "--inh-caps=-all"]);
    assert!(said.contains("reads: 1 open"), "{said}");
    let said = inside(&["unshare", "--map-user=1000", "--map-group=1000"]);
    assert!(said.contains("no rights inside a user namespace"), "{said}");
}

/// As the Helm chart gives a pod its source, with `mountPropagation: HostToContainer`.
#[test]
#[ignore = "needs root"]
fn a_nas_that_the_host_mounts_later_arrives_through_a_downstream_bind() {
    let mut site = Site::local();
    site.put("file", b"data");
    let _host = Tmpfs::mount(&site.scratch("host"), "size=1m");
    mount_change(site.scratch("host"), MountPropagationFlags::SHARED).unwrap();
    let on_host = site.scratch("host/nas");
    site.source = site.scratch("source");
    [&on_host, &site.source].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    mount_bind(&on_host, &site.source).unwrap();
    mount_change(&site.source, MountPropagationFlags::DOWNSTREAM).unwrap();

    let mount = site.mount(&[]);
    assert!(names(mount.path("")).is_empty());
    let _nas = Nas::mount(&site.backing, &on_host, Default::default()).unwrap();
    eventually("the NAS shows", || fs::read(mount.path("file")).is_ok_and(|bytes| bytes == b"data"));
    mount.unmount();
}

#[test]
#[ignore = "needs root"]
fn a_group_that_the_namespace_cannot_name_is_explained_and_the_remedy_works() {
    let site = site_with_file();
    let account = Account::new(&site, MEMBER);
    chown(site.behind("train/file"), None, Some(TEAM)).unwrap();
    let copy = |places: &[&str], from: &str, is_in_file: bool| {
        let mut command = account.foreread(run_on(&site).args(places).args(["--cache-dir", "cache"]));
        let script = format!("cp -a {from}/train/file copy; stat -c %g copy; rm copy");
        fs::write(account.home.join("job.sh"), &script).unwrap();
        let words = if is_in_file { vec!["job.sh"] } else { vec!["-c", &script] };
        let output = run(command.args(["--", "sh"]).args(words));
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    for is_in_file in [false, true] {
        let [_, said] = copy(&[], site.source.to_str().unwrap(), is_in_file);
        assert!(said.contains("user namespace") && said.contains("mount point"), "{said}");
    }
    let [group, said] = copy(&["point"], "point", false);
    assert_eq!(group, format!("{TEAM}\n"));
    assert!(!said.contains("user namespace"), "{said}");
}

/// The helper stands in for Ubuntu 25.04's AppArmor profile, which lists directories and flags.
#[test]
#[ignore = "needs root"]
fn a_confined_fusermount_serves_a_cache_on_any_disk() {
    let site = site_with_file();
    let account = Account::new(&site, MEMBER);
    let script = r#"#!/bin/sh
        case "$*" in
            *noatime*) ;;
            -h | *" -- /tmp/foreread-mount-"*) exec fusermount3 "$@" ;;
        esac
        echo "fusermount3: mount failed: Permission denied" >&2; exit 1"#;
    let helper = account.home.join("confined");
    succeed(Command::new("sh").args(["-c", r#"echo "$1" >"$0"; chmod 755 "$0""#]).arg(&helper).arg(script));
    let start = |places: &[&str]| {
        let mut command = account.foreread(run_on(&site).args(places).args(["--cache-dir", "cache"]));
        run(command.env("FUSERMOUNT_PATH", &helper).args(["--", "cat"]).arg(site.source.join("train/file")))
    };
    assert_eq!(start(&[]).stdout, b"data\n");
    assert!(String::from_utf8(start(&["point"]).stderr).unwrap().contains("AppArmor"));
}

#[test]
fn further_sources_are_cached_scouted_and_shared() {
    let (site, other) = (site_with_file(), site_with_file());
    let earlier = Job::start(&mut run_on(&other));
    let mut command = run_on(&site);
    let job = Job::start(command.arg("--also").arg(&other.source).env("OTHER", &other.source));
    assert_eq!(job.ask(r#"cat "$SOURCE/train/file" "$OTHER/train/file" | xargs"#), "data data");
    assert_eq!(job.ask(r#"stat -c %d "$OTHER""#), earlier.ask(r#"stat -c %d "$SOURCE""#));
    assert_eq!(job.ask(r#"echo "$FOREREAD_SCOUT" | grep -cxF -e "$SOURCE" -e "$OTHER""#), "2");
    let said = job.finish();
    for source in [&site.source, &other.source] {
        assert!(said.contains(&format!("{}: reads: 1 open", source.display())), "{said}");
    }
    earlier.finish();
}

#[test]
fn further_sources_split_the_cache_that_was_asked_for() {
    let (site, other) = (site_with_file(), site_with_file());
    let [run_in_place, _] = both_forms(&site);
    let mut command = run_in_place();
    command.args(["--cache-size", "64MiB", "--also"]).arg(&other.source);
    let said = Job::start(&mut command).finish();
    assert_eq!(said.matches(&format!("32 MiB of cache in {}", site.cache.display())).count(), 2, "{said}");

    let mistaken = run(run_on(&site).arg(&other.source).args(["--", "true"]));
    assert!(String::from_utf8(mistaken.stderr).unwrap().contains("--also"));
}
