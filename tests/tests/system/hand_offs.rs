//! What one node has finished writing is what the next one reads, at once and with the default settings.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, LARGE, Mapping, Mount, SMALL, Site, assert_same, both_ways, bytes, errno, eventually,
    names, succeed,
};

/// A client that keeps attributes as long as NFS may. Only its opens ask the server.
fn caching_client() -> Behaviour {
    Behaviour { attribute_cache: Duration::from_secs(60), ..Behaviour::default() }
}

/// Gives `job` a writer's mount and a reader's, each on a client of its own. What `prepare` makes is at rest by then.
fn on_two_nodes(client: Behaviour, prepare: impl Fn(&Site), job: impl Fn(&Site, &Mount, &Mount)) {
    for site in both_ways(|| Site::first_node(&client)) {
        let other = site.second_node(&client);
        prepare(&site);
        site.outwait(Duration::from_millis(20));
        job(&site, &other.mount(&[]), &site.mount(&[]));
    }
}

/// Reads a file until the cache has it, so that only a check against the source can find the next version.
#[track_caller]
fn load_until_cached(mount: &Mount, name: &str, seed: u64, size: usize) {
    eventually("the file is a hit", || {
        let fetched = mount.total("source_bytes_read");
        mount.check(name, seed, size);
        mount.total("source_bytes_read") == fetched
    });
}

#[test]
fn a_checkpoint_that_is_overwritten_in_place() {
    let files = [("run/weights.pt", LARGE), ("run/state.json", 300)];
    let prepare = |site: &Site| files.iter().for_each(|(name, size)| site.put(name, &bytes(0, *size)));
    on_two_nodes(caching_client(), prepare, |_, writer, reader| {
        for step in 1..4 {
            for (name, size) in files {
                load_until_cached(reader, name, step - 1, size);
                fs::write(writer.path(name), bytes(step, size)).unwrap();
                let mapping = Mapping::new(&File::open(reader.path(name)).unwrap(), false).unwrap();
                assert_same(&mapping.read().unwrap(), &bytes(step, size), name);
                reader.check(name, step, size);
            }
        }
    });
}

#[test]
fn a_checkpoint_that_is_replaced_by_a_rename() {
    replace_by_renames(|_| ());
}

#[test]
fn an_open_checkpoint_that_is_replaced_by_a_rename() {
    replace_by_renames(|path| File::open(path).unwrap());
}

/// The reader keeps what `hold` makes of the old file until it has loaded the new one.
fn replace_by_renames<T>(hold: impl Fn(PathBuf) -> T) {
    let size = |step: u64| [SMALL, SMALL, LARGE, LARGE, 10][step as usize];
    let prepare = |site: &Site| site.put("run/model.bin", &bytes(0, size(0)));
    on_two_nodes(caching_client(), prepare, |_, writer, reader| {
        for step in 1..5 {
            load_until_cached(reader, "run/model.bin", step - 1, size(step - 1));
            let _held = hold(reader.path("run/model.bin"));
            fs::write(writer.path("run/model.tmp"), bytes(step, size(step))).unwrap();
            fs::rename(writer.path("run/model.tmp"), writer.path("run/model.bin")).unwrap();
            reader.check("run/model.bin", step, size(step));
        }
    });
}

/// A client that caches attributes follows an old link by itself, so this one does not.
#[test]
fn a_link_to_the_latest_step_and_a_directory_that_is_swapped_in() {
    let prepare = |site: &Site| {
        ["step0/model.bin", "current/model.bin"].iter().for_each(|name| site.put(name, &bytes(0, SMALL)));
        symlink("step0", site.behind("newest")).unwrap();
    };
    on_two_nodes(Behaviour::default(), prepare, |_, writer, reader| {
        let loaded = ["newest/model.bin", "current/model.bin"];
        for step in 1..4 {
            loaded.iter().for_each(|name| load_until_cached(reader, name, step - 1, SMALL));
            for directory in [format!("step{step}"), "next".into()] {
                fs::create_dir(writer.path(&directory)).unwrap();
                fs::write(writer.path(directory).join("model.bin"), bytes(step, SMALL)).unwrap();
            }
            symlink(format!("step{step}"), writer.path("link")).unwrap();
            for (from, to) in [("link", "newest"), ("current", &format!("old{step}")), ("next", "current")] {
                fs::rename(writer.path(from), writer.path(to)).unwrap();
            }
            loaded.iter().for_each(|name| reader.check(name, step, SMALL));
        }
    });
}

/// Many files that are older than the job, and are read in order again and again, look much like a dataset.
#[test]
fn a_sharded_checkpoint_that_is_saved_again_has_no_shard_of_an_earlier_step() {
    const SHARDS: u64 = 40;
    const SIZE: usize = 4 * KIB;
    let layouts: [fn(u64) -> String; 3] = [
        |i| format!("dcp/__{i}_0.distcp"),
        |i| format!("hub/model-{i:05}-of-00040.safetensors"),
        |i| format!("zero/layer_{i:02}-model_states.pt"),
    ];
    let shards = || layouts.iter().flat_map(|name| (0..SHARDS).map(name)).zip(0..);
    let prepare = |site: &Site| shards().for_each(|(name, i)| site.put(name, &bytes(i, SIZE)));
    on_two_nodes(caching_client(), prepare, |_, writer, reader| {
        let load = |step: u64| shards().for_each(|(name, i)| reader.check(name, 1000 * step + i, SIZE));
        for directory in ["dcp", "hub", "zero"] {
            assert_eq!(names(reader.path(directory)).len(), SHARDS as usize);
        }
        (0..3).for_each(|_| load(0));
        for step in 1..3 {
            // The reader never pauses, so nothing but its own check can tell it of the change.
            for (name, i) in shards() {
                fs::write(writer.path(&name), bytes(1000 * step + i, SIZE)).unwrap();
                reader.check(name, 1000 * step + i, SIZE);
            }
            load(step);
        }
    });
}

#[test]
fn a_counter_under_the_flock_command_loses_no_update() {
    const TURNS: usize = 8;
    for site in both_ways(Site::remote) {
        site.put("count", b"0\n");
        site.put("count.lock", b"");
        site.outwait(Duration::ZERO);
        let neighbour = site.neighbour();
        let (here, there) = (site.mount(&[]), neighbour.mount(&[]));
        let count_in = |directory: PathBuf| {
            // The pause lets a version settle, and so be cached.
            let add_one = "sleep 0.03; n=$(cat count); echo $((n + 1)) > count";
            for _ in 0..TURNS {
                succeed(
                    Command::new("flock").args(["count.lock", "sh", "-c", add_one]).current_dir(&directory),
                );
            }
        };
        thread::scope(|scope| {
            for directory in [here.path(""), there.path(""), site.source.clone()] {
                scope.spawn(move || count_in(directory));
            }
        });
        assert_eq!(fs::read_to_string(site.behind("count")).unwrap(), format!("{}\n", 3 * TURNS));
    }
}

#[test]
fn an_edit_from_another_terminal() {
    let prepare = |site: &Site| site.put("code/train.py", &bytes(0, 2000));
    on_two_nodes(caching_client(), prepare, |site, _, job| {
        let path = site.source.join("code/train.py");
        for edit in 1..5 {
            load_until_cached(job, "code/train.py", edit - 1, 1999 + edit as usize);
            // Some editors move the old file aside, and others write into it.
            if edit % 2 == 0 {
                fs::rename(&path, path.with_extension("py~")).unwrap();
            }
            fs::write(&path, bytes(edit, 2000 + edit as usize)).unwrap();
            assert_eq!(fs::metadata(job.path("code/train.py")).unwrap().len(), 2000 + edit);
            job.check("code/train.py", edit, 2000 + edit as usize);
        }
    });
}

#[test]
fn a_marker_that_comes_after_many_misses_and_goes_again() {
    let prepare = |site: &Site| site.put("run/README", b"");
    on_two_nodes(Behaviour::default(), prepare, |_, writer, reader| {
        for step in 0..5 {
            assert_eq!(names(reader.path("run")), ["README"]);
            (0..30).for_each(|_| assert_eq!(errno(fs::metadata(reader.path("run/done"))), libc::ENOENT));
            fs::write(writer.path("run/done"), bytes(step, 8)).unwrap();
            load_until_cached(reader, "run/done", step, 8);
            fs::remove_file(writer.path("run/done")).unwrap();
            assert_eq!(errno(File::open(reader.path("run/done"))), libc::ENOENT);
        }
    });
}

#[test]
fn parts_that_are_gathered_after_a_barrier() {
    let prepare = |site: &Site| site.put("parts/README", b"");
    on_two_nodes(caching_client(), prepare, |_, other, gatherer| {
        for step in 0..20 {
            fs::write(gatherer.path(format!("parts/{step}.0")), b"ours").unwrap();
            assert_eq!(names(gatherer.path("parts")).len(), 2 * step + 2);
            fs::write(other.path(format!("parts/{step}.1")), b"theirs").unwrap();
            assert_eq!(gatherer.read(format!("parts/{step}.1")), b"theirs");
        }
    });
}
