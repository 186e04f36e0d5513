//! Tests of the sources of settings, their precedence and their errors.

use rstest::rstest;

use strum::VariantArray;

use super::*;
use crate::bootstrap::config::{Network, ShmMethod, Tune, values};
use crate::types::error::ErrorKind;

const SAMPLE: &str = include_str!("../../../../tests/formats/config-v1.toml");

pub(super) fn build(builder: ConfigBuilder, variables: &[(&str, &str)]) -> Result<Config> {
    builder.build_with(&variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

fn with_file(bytes: impl AsRef<[u8]>, builder: ConfigBuilder, variables: &[(&str, &str)]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    build(builder, &[variables, &[(FILE_VARIABLE, file.path().to_str().unwrap())]].concat())
}

pub(super) fn assert_refused(outcome: Result<Config>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
}

#[test]
fn the_version_1_file_opens_whole() {
    let config = with_file(SAMPLE, Config::builder(), &[]).unwrap();
    assert_eq!((config.rank, config.world_size, config.local_rank()), (1, 4, 0));
    assert_eq!((config.master_addr.as_deref(), config.master_port), (Some("node-0.example"), Some(29500)));
    assert!(matches!(&config.store_kind, StoreKind::Redis(url) if url.0 == "redis://:sesame@cache.example/2"));
    assert_eq!((config.job.name.as_str(), config.port_range.clone()), ("run-7", Some(50_000..=50_100)));
    assert_eq!((config.interface.clone(), config.radix, config.network), ("10.1.0.0/16".parse().ok(), 8, Network::Ucx));
    assert_eq!(config.secret.as_ref().unwrap().0, "only an example of a secret");
    assert_eq!(config.tls, ["rank.pem", "rank.key", "ca.pem"].map(|file| Some(PathBuf::from("/etc/job").join(file))));
    assert_eq!(config.trace_dir, Some("/var/log/traces".into()));
    assert_eq!((config.backend.as_str(), config.host_id.as_deref()), ("tcp", Some("rack-7")));
    assert_eq!(
        (config.device.name(), config.device.index, config.timeout),
        ("cuda", Some(1), Duration::from_millis(2500))
    );
    assert_eq!((config.exact_order, config.tune), (true, Tune::Off));
    assert_eq!((config.algorithm, config.shm_method), (values::Algorithm::Ring, ShmMethod::Copy));
    assert!(config.compare_calls && config.libraries.len() == 6);
    assert!(
        config
            .libraries
            .iter()
            .all(|(key, path)| path.display().to_string() == format!("/opt/{}/lib", key.replace("_library", "")))
    );
}

#[test]
fn a_program_may_ignore_the_launcher() {
    let variables = [("RANK", "9"), ("LOCAL_RANK", "-1"), ("MASTER_PORT", "0"), ("ANYCCL_MASTER_ADDR", "own")];
    assert_refused(build(Config::builder(), &variables), &["LOCAL_RANK"]);
    let config = build(Config::builder().ignore_launcher(), &variables).unwrap();
    assert_eq!((config.rank, config.master_port, config.master_addr.as_deref()), (0, None, Some("own")));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = format!("{:?}", with_file(SAMPLE, Config::builder(), &[]).unwrap());
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let shouted = SAMPLE.replace("backend = \"tcp\"", "  Backend   =  \" TCP \"").replace("2.5s", "2500 MS");
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<_> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [windows.as_bytes(), shouted.as_bytes(), &utf16, &big_endian] {
        assert_eq!(format!("{:?}", with_file(bytes, Config::builder(), &[]).unwrap()), expected);
    }
}

#[test]
fn the_builder_beats_the_environment_which_beats_the_file() {
    let variables =
        [("ANYCCL_BACKEND", "shm"), ("ANYCCL_TIMEOUT", "7"), ("RANK", "2"), ("ANYCCL_RANK", "3"), ("ANYCCL_TUNE", "")];
    let config = with_file(SAMPLE, Config::builder().timeout(Duration::from_micros(1500)), &variables).unwrap();
    assert_eq!(
        (config.timeout.as_micros(), config.backend.as_str(), config.rank, &*config.tune.to_string()),
        (1500, "shm", 3, "off")
    );
}

#[rstest]
#[case("30", 30_000)]
#[case("0.25", 250)]
#[case("2.5s", 2_500)]
#[case("\u{feff} 500MS\r\n", 500)]
#[case("10m", 600_000)]
#[case("10M", 600_000)]
#[case("1h 30m", 5_400_000)]
fn timeouts(#[case] text: &str, #[case] millis: u128) {
    let times = |name| {
        let config = build(Config::builder(), &[(name, text)]).unwrap();
        (config.timeout.as_millis(), config.host_timeout.as_millis())
    };
    assert_eq!((times("ANYCCL_TIMEOUT"), times("ANYCCL_HOST_TIMEOUT")), ((millis, 120_000), (600_000, millis)));
}

#[rstest]
#[case("ANYCCL_TIMEOUT", "soon", "2.5s, 500ms")]
#[case("ANYCCL_TIMEOUT", "-1", "above zero")]
#[case("ANYCCL_TIMEOUT", "0", "above zero")]
#[case("ANYCCL_TIMEOUT", "nan", "above zero")]
#[case("ANYCCL_HOST_TIMEOUT", "0", "above zero")]
#[case("ANYCCL_HOST_TIMEOUT", "never", "2.5s, 500ms")]
#[case("ANYCCL_TUNE", "fast", "off, safe, full")]
#[case("ANYCCL_DEVICE", "cuda:x", "cuda:N")]
#[case("ANYCCL_EXACT_ORDER", "maybe", "true, false")]
#[case("ANYCCL_RENDEZVOUS", "http://a:1", "tcp://HOST:PORT")]
#[case("ANYCCL_RENDEZVOUS", "tcp://a", "tcp://HOST:PORT")]
#[case("ANYCCL_RENDEZVOUS", "file://here", "file:///FOLDER")]
#[case("ANYCCL_RENDEZVOUS", "file:///a?job=../b", "letters, digits")]
#[case("ANYCCL_INTERFACE", "10.0.0.0/40", "eth0")]
#[case("ANYCCL_PORT_RANGE", "9-8", "50000-50100")]
#[case("ANYCCL_RADIX", "1", "2 to 64")]
#[case("WORLD_SIZE", "0", "1 to 8192")]
#[case("MASTER_PORT", "70000", "1 to 65535")]
fn a_bad_value_names_key_value_and_choices(#[case] name: &str, #[case] value: &str, #[case] choices: &str) {
    assert_refused(build(Config::builder(), &[(name, value)]), &[name, value, choices]);
}

#[rstest]
#[case(b"bakend = 'tcp'", &["config file", "bakend", "backend"])]
#[case(b"tune = 3", &["config file", "tune = \"3\"", "off, safe, full"])]
#[case(b"version = 2", &["version = 1"])]
#[case(b"tune = 'off'\nTUNE = 'full'", &["tune is set twice"])]
#[case(b"[anyccl]\ntune = 'off'", &["anyccl has type table"])]
#[case(b"\nbackend = tcp", &["not valid TOML", "line 2"])]
#[case("\nbackend =\u{a0}'tcp'".as_bytes(), &["line 2", "U+00A0", "plain space"])]
#[case(b"host_id = '\xe9'", &["UTF-8"])]
#[case(b"\xff\xfe#\0\n", &["UTF-8"])]
#[case(b"a\0=\x001\0", &["UTF-16", "save it as UTF-8"])]
#[case(br#"trace_dir = "C:\Users\x""#, &["line 1", "single quotes"])]
#[case(&[b' '; (1 << 20) + 1], &["1 MiB"])]
fn a_bad_file_says_what_is_wrong(#[case] bytes: &[u8], #[case] words: &[&str]) {
    assert_refused(with_file(bytes, Config::builder(), &[]), words);
}

#[test]
fn settings_that_do_not_fit_together_are_refused() {
    assert_refused(build(Config::builder(), &[("RANK", "2"), ("WORLD_SIZE", "2")]), &["RANK is 2", "WORLD_SIZE"]);
    assert_refused(build(Config::builder(), &[("WORLD_SIZE", "2")]), &["RANK is not set"]);
    assert_refused(build(Config::builder().backend("nccl").set("device", "rocm"), &[]), &["expected cuda"]);
    assert_refused(build(Config::builder().set("tls_cert", "a"), &[]), &["all three"]);
    assert_refused(build(Config::builder().set("colour", 1), &[]), &["colour", "timeout"]);
    assert_refused(build(Config::builder().file("missing.toml"), &[]), &["missing.toml", "cannot be read"]);
}

#[test]
fn the_manual_has_just_these_keys_with_their_defaults_and_choices() {
    let manual = include_str!("../../../../docs/settings.md");
    let mut listed: Vec<_> =
        manual.lines().filter_map(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0)).collect();
    let mut keys: Vec<_> = Key::VARIANTS.iter().map(|key| key.name()).collect();
    listed.sort();
    keys.sort();
    assert_eq!(listed, keys);
    let row = |key: Key| manual.lines().find(|row| row.starts_with(&format!("| `{key}` |"))).unwrap();
    let described = |config: Config| format!("{config:?}");
    for &key in Key::VARIANTS.iter().filter(|key| ![Key::MasterAddr, Key::ProfileDir].contains(key)) {
        let default = row(key).split('|').nth(2).unwrap().trim();
        if default.starts_with(|first: char| first == '`' || first.is_ascii_digit()) {
            let with_default = build(Config::builder().set(key.name(), default.trim_matches('`')), &[]).unwrap();
            assert_eq!(described(with_default), described(build(Config::builder(), &[]).unwrap()), "{key}");
        }
    }
    let choices = [
        (Key::Tune, <Tune as strum::VariantNames>::VARIANTS),
        (Key::Network, <Network as strum::VariantNames>::VARIANTS),
        (Key::ShmMethod, <ShmMethod as strum::VariantNames>::VARIANTS),
    ];
    for (key, names) in choices {
        assert!(names.iter().all(|name| row(key).contains(&format!("`{name}`"))), "{key}");
    }
}

#[test]
fn no_message_shows_a_secret() {
    let builder = Config::builder().set("secret", "sesame sesame sesame").set("rendezvous", "redis://:sesame@a");
    let texts = [
        format!("{builder:?}"),
        format!("{:?}", build(builder, &[]).unwrap()),
        build(Config::builder(), &[("ANYCCL_SECRET", "sesame")]).unwrap_err().to_string(),
        build(Config::builder(), &[("ANYCCL_RENDEZVOUS", "rediss://:sesame@a")]).unwrap_err().to_string(),
        build(Config::builder(), &[("ANYCCL_RENDEZVOUS", "redis://a?password=sesame")]).unwrap_err().to_string(),
        with_file("secret = \"sesame sesame sesame", Config::builder(), &[]).unwrap_err().to_string(),
    ];
    assert!(texts.iter().all(|text| !text.contains("sesame")), "{texts:#?}");
}

#[rstest]
fn a_path_may_start_with_the_home_folder(#[values("~", "$HOME", "${HOME}", "%USERPROFILE%")] home: &str) {
    let folder = tempfile::tempdir().unwrap();
    let keys = ["trace_dir", "profile_dir", "tls_cert", "tls_key", "tls_ca", "ucx_library"];
    let lines = keys.map(|key| format!("{key} = '{home}/{key}'\n")).concat();
    std::fs::write(folder.path().join("a.toml"), format!("{lines}rendezvous = 'file://{home}/rendezvous'")).unwrap();
    let variables =
        [(files::HOME_VARIABLE, folder.path().to_str().unwrap()), (FILE_VARIABLE, &format!("{home}/a.toml"))];
    let Config { trace_dir, profile_dir, tls: [cert, key, ca], mut libraries, store_kind, .. } =
        build(Config::builder(), &variables).unwrap();
    let paths = [trace_dir, profile_dir, cert, key, ca, libraries.remove("ucx_library")];
    assert_eq!(paths, keys.map(|key| Some(folder.path().join(key))));
    assert!(matches!(store_kind, StoreKind::Folder(path) if path == folder.path().join("rendezvous")));
}

#[test]
fn a_path_that_only_a_shell_could_expand_is_refused() {
    for path in ["~bob/traces", "$SCRATCH/traces", "%TEMP%"] {
        assert_refused(build(Config::builder().set("trace_dir", path), &[]), &["trace_dir", path, "not expanded"]);
    }
    assert_eq!(build(Config::builder().set("trace_dir", "./~a"), &[]).unwrap().trace_dir, Some("./~a".into()));
}
