//! Whatever is wrong with Valkey, every read gives the right bytes, and Valkey's return is noticed.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use foreread_tests::{Mount, Valkey, eventually};

use crate::{FILES, NO_KEY, SIZE, await_state, count, filled, join, on_new_node, site_with_dataset};

fn read_cold(mount: &Mount, files: &[std::path::PathBuf]) {
    mount.command("evict", "");
    mount.check_dataset(files, SIZE);
}

fn assert_is_reported_down(mount: &Mount) {
    await_state(mount, "down");
    assert!(mount.problems().concat().contains("the shared cache at 127.0.0.1:"), "{:?}", mount.problems());
}

fn assert_is_used_again(mount: &Mount, files: &[std::path::PathBuf]) {
    await_state(mount, "up");
    let hits = count(mount, "hits");
    eventually("reads hit the shared cache", || {
        read_cold(mount, files);
        count(mount, "hits") >= hits + FILES as u64
    });
    assert_eq!(mount.problems(), [""; 0]);
}

#[test]
fn a_valkey_that_is_dead_at_the_start_or_killed_later() {
    let ((site, files), mut valkey) = (site_with_dataset(), Valkey::start(&[]));
    valkey.kill();
    let mount = site.mount(&[NO_KEY, "--shared-cache", &valkey.url()]);
    for _ in 0..2 {
        read_cold(&mount, &files);
        assert_is_reported_down(&mount);
        valkey.restart();
        assert_is_used_again(&mount, &files);
        valkey.kill();
    }
}

#[test]
fn a_valkey_that_stops_answering_is_waited_for_once() {
    let (site, files) = site_with_dataset();
    let valkey = filled(&site, &files, &[]);
    let mount = join(&site, &valkey.url(), &[]);
    valkey.set_stopped(true);
    mount.check(&files[0], 0, SIZE);
    assert_is_reported_down(&mount);
    let errors = count(&mount, "errors");
    mount.check_dataset(&files, SIZE);
    assert!(count(&mount, "errors") < errors + FILES as u64 / 4);
    valkey.set_stopped(false);
    assert_is_used_again(&mount, &files);
}

/// Returns the port of a proxy that holds back what goes to Valkey while `is_slow`. As with a host name, a new
/// `valkey_port` counts only for new connections.
fn proxy(valkey_port: Arc<AtomicU16>, is_slow: Arc<AtomicBool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut server, is_slow) =
                (TcpStream::connect(("127.0.0.1", valkey_port.load(Relaxed))).unwrap(), is_slow.clone());
            let (mut answers, mut back) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut answers, &mut back));
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 20];
                while let Ok(len @ 1..) = client.read(&mut buffer) {
                    is_slow.load(Relaxed).then(|| thread::sleep(Duration::from_millis(200)));
                    let _ = server.write_all(&buffer[..len]);
                }
            });
        }
    });
    port
}

#[test]
fn a_slow_valkey_is_passed_over() {
    let ((site, files), is_slow) = (site_with_dataset(), Arc::new(AtomicBool::new(false)));
    let valkey = filled(&site, &files, &[]);
    let mount =
        join(&site, &format!("127.0.0.1:{}", proxy(Arc::new(valkey.port.into()), is_slow.clone())), &[]);
    is_slow.store(true, Relaxed);
    assert_is_reported_down(&mount);
    mount.check_dataset(&files, SIZE);
    assert_eq!(count(&mount, "hits"), 0);
    is_slow.store(false, Relaxed);
    assert_is_used_again(&mount, &files);
}

#[test]
fn a_cluster_that_loses_a_server() {
    let ((site, files), mut servers) = (site_with_dataset(), Valkey::cluster(&[]));
    let mount = join(&site, &servers[0].url(), &[]);
    mount.check_dataset(&files, SIZE);
    for lost in [1, 0] {
        servers[lost].kill();
        read_cold(&mount, &files);
        assert_is_reported_down(&mount);
        servers[lost].restart();
        assert_is_used_again(&mount, &files);
    }
}

#[test]
fn damaged_values_are_rejected_and_replaced() {
    let (site, files) = site_with_dataset();
    let valkey = filled(&site, &files, &[]);
    for damage in [
        "redis.call('SETRANGE', key, 100, 'flipped')",
        "redis.call('APPEND', key, string.rep('x', 100000))",
        "redis.call('SET', key, redis.call('GETRANGE', key, 0, 500))",
        "redis.call('SET', key, 'x')",
        "redis.call('DEL', key) redis.call('LPUSH', key, 'a list')",
        // Each value is intact, under its neighbour's name.
        "redis.call('SET', key, values[i % #keys + 1])",
        "redis.call('FLUSHALL')",
    ] {
        let script = format!(
            "local keys = redis.call('KEYS', '*') local values = redis.call('MGET', unpack(keys)) \
             for i, key in ipairs(keys) do {damage} end"
        );
        valkey.ask(&["EVAL", &script, "0"]);
        let read = || on_new_node(&site, &valkey.url(), &[], |mount| mount.check_dataset(&files, SIZE));
        assert_eq!([read(), read()], [FILES * SIZE, 0], "{damage}");
    }
}

#[test]
fn a_valkey_that_takes_no_more_is_still_read() {
    let (site, files) = site_with_dataset();
    let valkey = filled(&site, &files, &[]);
    site.put("late", b"not yet shared");
    site.outwait(Duration::ZERO);
    let read = |url: &str, problem: &str| {
        on_new_node(&site, url, &[], |mount| {
            assert_eq!(mount.read("late"), b"not yet shared");
            mount.check_dataset(&files, SIZE);
            eventually("the problem is told", || mount.problems().concat().contains(problem));
            assert_eq!(mount.problems().is_empty(), problem.is_empty());
        })
    };
    valkey.ask(&["ACL", "SETUSER", "reader", "on", ">word", "~*", "+getrange"]);
    assert!(read(&format!("redis://reader:word@127.0.0.1:{}", valkey.port), "run SET") < SIZE);
    valkey.ask(&["CONFIG", "SET", "maxmemory", "1mb"]);
    assert!(read(&valkey.url(), "") < SIZE);
    assert_eq!(valkey.key_count(), FILES);
}

#[test]
fn writes_follow_a_failover() {
    let ((site, files), old, new) = (site_with_dataset(), Valkey::start(&[]), Valkey::start(&[]));
    let primary = Arc::new(AtomicU16::new(old.port));
    let mount = join(&site, &format!("127.0.0.1:{}", proxy(primary.clone(), Arc::default())), &[]);
    old.ask(&["REPLICAOF", "127.0.0.1", &new.port.to_string()]);
    eventually("the refusal is told", || {
        read_cold(&mount, &files);
        mount.problems().concat().contains("READONLY")
    });
    primary.store(new.port, Relaxed);
    eventually("the new primary is filled", || {
        read_cold(&mount, &files);
        new.key_count() == FILES && mount.problems().is_empty()
    });
}
