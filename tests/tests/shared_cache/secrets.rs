//! Passwords, TLS, the key file, and the source's own permissions.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use foreread_tests::{User, Valkey, errno, free_port, run, succeed};

use crate::{FILES, NO_KEY, SIZE, await_state, count, filled, join, on_new_node, site_with_dataset};

const PASSWORD: &str = "hunter2";

#[test]
fn a_password_is_used_and_never_shown() {
    let ((site, files), valkey) = (site_with_dataset(), Valkey::start(&["--requirepass", PASSWORD]));
    for (login, state) in [(":hunter2@", "up"), (":hunter2-wrong@", "down"), ("", "down")] {
        let (node, url) = (site.neighbour(), format!("redis://{login}127.0.0.1:{}", valkey.port));
        let trace = node.scratch("trace");
        let mut command =
            node.mount_command(&[NO_KEY, "--shared-cache", &url, "--trace", trace.to_str().unwrap()]);
        command.env("FOREREAD_LOG", "trace");
        let mount = foreread_tests::Mount::start(&node, command);
        await_state(&mount, state);
        mount.check_dataset(&files, SIZE);
        assert_eq!(mount.problems().concat().contains("check the user and password"), state == "down");
        let mut shown = mount.status().to_string() + &mount.command("status", "");
        mount.unmount();
        shown += &fs::read_to_string(node.scratch("log")).unwrap();
        shown += &succeed(foreread_tests::foreread().args(["trace", "show"]).arg(trace));
        assert!(!shown.contains(PASSWORD), "{shown}");
    }
    valkey.await_keys(FILES);
}

#[test]
fn bad_settings_are_refused_with_their_cause_and_without_the_password() {
    let (site, _) = site_with_dataset();
    let file = |name: &str, text: &str| {
        fs::write(site.scratch(name), text).unwrap();
        site.scratch(name).to_str().unwrap().to_owned()
    };
    let url = "rediss://:hunter2@127.0.0.1:1";
    for (flags, cause) in [
        (&["--shared-cache", "http://:hunter2@127.0.0.1"][..], "write redis://HOST:PORT"),
        (&["--config", &file("url", "shared-cache = 'redis://:hunter2@127.0.0.1:port'")], "line 1"),
        (&["--config", &file("unquoted", "shared-cache = redis://:hunter2@127.0.0.1")], "line 1"),
        (&["--config", &file("misspelt", "shared_cache = 'redis://:hunter2@127.0.0.1'")], "shared_cache"),
        (&["--shared-cache", url], "needs a key"),
        (&["--shared-cache", url, "--shared-cache-no-key=false"], "needs a key"),
        (&["--shared-cache", url, "--shared-cache-key", &file("short", "hunter2\n")], "openssl rand"),
        (&["--shared-cache", url, "--shared-cache-key", "/dev/zero"], "over 4 KiB"),
        (&["--shared-cache", url, "--shared-cache-key", "absent"], "check --shared-cache-key"),
        (&["--shared-cache", url, "--shared-cache-ca", &file("empty", "")], "holds no certificate"),
    ] {
        let output = run(&mut site.mount_command(flags));
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && complaint.contains(cause) && !complaint.contains(PASSWORD),
            "{complaint}"
        );
    }
}

#[test]
fn a_config_file_without_a_key_mounts_and_leaves_valkey_alone() {
    let ((site, files), valkey) = (site_with_dataset(), Valkey::start(&[]));
    let config = site.scratch("config.toml");
    fs::write(&config, format!("version = 1\nshared-cache = '{}'", valkey.url())).unwrap();
    let mount = site.mount(&["--config", config.to_str().unwrap()]);
    await_state(&mount, "down");
    mount.check_dataset(&files, SIZE);
    assert!(mount.problems().concat().contains("--shared-cache-key"), "{:?}", mount.problems());
    mount.unmount();
    assert_eq!(valkey.key_count(), 0);
}

#[test]
fn only_nodes_with_the_same_key_share() {
    let (site, files) = site_with_dataset();
    let key = |name: &str, text: String| {
        fs::write(site.scratch(name), text).unwrap();
        format!("--shared-cache-key={}", site.scratch(name).display())
    };
    let valkey = filled(&site, &files, &[&key("key", "7f".repeat(32))]);
    let read = |flags: &[&str]| {
        on_new_node(&site, &valkey.url(), flags, |mount| mount.check_dataset(&files, SIZE)) / SIZE
    };
    assert_eq!(read(&[&key("saved on Windows", "7f".repeat(32) + "\r\n")]), 0);
    assert_eq!([read(&[&key("other", "80".repeat(32))]), read(&[])], [FILES; 2]);
}

#[test]
fn valkey_holds_neither_a_name_nor_the_content() {
    let ((site, _), valkey) = (site_with_dataset(), Valkey::start(&[]));
    site.put("diagnosis.txt", b"plain words");
    site.outwait(Duration::ZERO);
    on_new_node(&site, &valkey.url(), &[], |mount| assert_eq!(mount.read("diagnosis.txt"), b"plain words"));
    let name = valkey.ask(&["RANDOMKEY"]);
    let stored = valkey.ask(&["--no-raw", "GET", &name]);
    assert!(
        name.starts_with("foreread:1:") && !name.contains("diagnosis") && !stored.contains("plain"),
        "{name} {stored}"
    );
}

#[test]
fn tls_trusts_only_the_given_authority() {
    let (site, files) = site_with_dataset();
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| site.scratch(name).to_str().unwrap().to_owned());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=valkey \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    succeed(Command::new("openssl").args(request.split(' ')).args(["-out", &certificate, "-keyout", &key]));
    let port = free_port().to_string();
    let files_of_tls = ["--tls-cert-file", &certificate, "--tls-key-file", &key];
    let _valkey =
        Valkey::start(&[&files_of_tls[..], &["--tls-port", &port, "--tls-auth-clients", "no"]].concat());
    let url = format!("rediss://127.0.0.1:{port}");
    let read = || {
        on_new_node(&site, &url, &["--shared-cache-ca", &certificate], |mount| {
            mount.check_dataset(&files, SIZE)
        })
    };
    assert_eq!([read(), read()], [FILES * SIZE, 0]);
    let mount = join(&site, &url, &["--shared-cache-ca", &certificate]);
    fs::remove_file(&certificate).unwrap();
    mount.await_restart(mount.kill_server());
    await_state(&mount, "down");
    mount.check_dataset(&files, SIZE);
    mount.unmount();
    let mount = site.mount(&[NO_KEY, "--shared-cache", &url]);
    await_state(&mount, "down");
    assert!(mount.problems().concat().contains("certificate"), "{:?}", mount.problems());
}

#[test]
#[ignore = "needs root"]
fn the_source_still_decides_who_may_read() {
    let (site, files) = site_with_dataset();
    fs::set_permissions(site.behind(&files[0]), Permissions::from_mode(0o600)).unwrap();
    site.outwait(Duration::ZERO);
    let valkey = filled(&site, &files, &[]);
    let mount = join(&site, &valkey.url(), &["--allow-other"]);
    User { id: 60_003, groups: &[] }.act(|| {
        assert_eq!(errno(File::open(mount.path(&files[0]))), libc::EACCES);
        mount.check(&files[1], 1, SIZE);
    });
    assert!(count(&mount, "hits") > 0);
}
