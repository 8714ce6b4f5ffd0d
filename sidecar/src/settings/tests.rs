use std::fs;

use foreread_volume::config::LimitRule;

use super::*;

/// A file as version 1 defines it. Every later version must go on reading it.
const VERSION_1: &str = include_str!("version-1.toml");

fn launch(text: &[u8], overrides: Options) -> anyhow::Result<Launch> {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("foreread.toml");
    fs::write(&path, text).unwrap();
    let mut overrides = overrides;
    overrides.config = Some(path);
    Launch::from_overrides(Path::new("/no/source"), Place::At(Path::new("/no/mount")), overrides)
}

fn variables(pairs: &[(&str, &str)]) -> anyhow::Result<Options> {
    Options::from_variables(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
}

#[test]
fn a_version_1_file_sets_everything_however_it_was_saved() {
    let utf16 = format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    for text in [VERSION_1.as_bytes().to_vec(), windows.into_bytes(), utf16] {
        let launch = launch(&text, Options::default()).unwrap();
        let expected = Config {
            source: "/no/source".into(),
            mountpoint: "/no/mount".into(),
            cache_dir: "/no/cache".into(),
            cache_size: 200 << 30,
            memory: 64 << 20,
            metadata_ttl: None,
            ttl_covers_all_files: true,
            read_only: true,
            allow_other: true,
            passthrough: false,
            trace: Some("/no/job.trace".into()),
            min_free: 4096,
            max_files: 1_000_000,
            frozen: None,
            search_cores: None,
            shared_cache: None,
            limits: Limits {
                source_bytes: Some(500_000_000),
                source_operations: Some(2000),
                rules: vec![
                    LimitRule { uid: Some(0), read_bytes: Some(100_000_000), ..LimitRule::default() },
                    LimitRule {
                        uid: Some(1000),
                        directory: Some("runs/big".into()),
                        read_bytes: None,
                        write_bytes: Some(50_000_000),
                    },
                ],
            },
            tuning: foreread_predictor::Tuning { max_fetches: 64, ..Default::default() },
        };
        assert_eq!(launch.config, expected);
        assert_eq!(launch.metrics_addr, Some(([127, 0, 0, 1], 9567).into()));
    }
}

#[test]
fn a_higher_layer_wins_even_when_it_turns_something_off() {
    let overrides = variables(&[
        ("FOREREAD_READ_ONLY", "0"),
        ("FOREREAD_MAX_BANDWIDTH", "unlimited"),
        ("FOREREAD_MEMORY", ""),
        ("FOREREAD_FLAGS", "--nonsense"),
    ]);
    let config = launch(VERSION_1.as_bytes(), overrides.unwrap()).unwrap().config;
    assert_eq!((config.read_only, config.limits.source_bytes, config.memory), (false, None, 64 << 20));
}

#[test]
fn a_bad_variable_is_named() {
    let error = variables(&[("FOREREAD_CACHE_SIZE", "lots")]).unwrap_err().to_string();
    assert!(error.starts_with(r#"FOREREAD_CACHE_SIZE: --cache-size: "lots" is not a size"#), "{error}");
}

#[test]
fn a_bad_file_names_the_line_and_the_key() {
    for (text, place) in [
        ("\ncache-size = \"lots\"", "line 2 (`cache-size"),
        ("cache-size = 200G", "line 1 (`cache-size"),
        ("cache-size = -1", "line 1 (`cache-size"),
        ("cache-size = true", "line 1 (`cache-size"),
        ("memory = 1\nmemory = 2", "line 2 (`memory"),
        ("# note\ncache_size = 1", "line 2 (`cache_size"),
        ("version = 2", "line 1 (`version"),
        ("max-bandwidth = 500", "line 1 (`max-bandwidth"),
        ("[tuning]\nmax-fetches = \"many\"", "line 2 (`max-fetches"),
        ("[tuning]\nmax-fetches = 0", "max-fetches"),
        ("[tuning]\nlookahead-factor = nan", "lookahead-factor"),
        ("[[limit]]\nread = \"1M\"\n[[limit]]\nuser = 5", "line 3 (`[[limit]]"),
        ("[[limit]]\nread = \"1M\"\ndirectory = \"/mnt/a\"", "line 3 (`directory"),
        ("[[limit]]\nread = \"1M\"\nuser = \"no such user\"", "line 3 (`user"),
    ] {
        let error = launch(text.as_bytes(), Options::default()).unwrap_err().to_string();
        assert!(error.contains(place) && !error.contains('\n'), "{text}: {error}");
    }
}
