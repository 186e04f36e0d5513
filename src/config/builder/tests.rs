use rstest::rstest;

use super::*;
use crate::error::ErrorKind;

const SAMPLE: &str = include_str!("../../../tests/formats/config-v1.toml");

fn build(builder: ConfigBuilder, variables: &[(&str, &str)]) -> Result<Config> {
    builder.build_with(&variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

fn with_file(bytes: impl AsRef<[u8]>, builder: ConfigBuilder, variables: &[(&str, &str)]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    build(builder, &[variables, &[(FILE_VARIABLE, file.path().to_str().unwrap())]].concat())
}

fn assert_refused(outcome: Result<Config>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
}

#[test]
fn the_version_1_file_opens_whole() {
    let config = with_file(SAMPLE, Config::builder(), &[]).unwrap();
    assert_eq!((config.rank, config.world_size, config.local_rank()), (1, 4, 0));
    assert_eq!((config.master_addr.as_str(), config.master_port), ("node-0.example", Some(29500)));
    assert_eq!((config.backend.as_str(), config.host_id.as_deref()), ("tcp", Some("rack-7")));
    assert_eq!((config.device, config.timeout), (values::Device::Cuda(Some(1)), Duration::from_millis(2500)));
    assert_eq!((config.exact_order, config.tune.name()), (true, "off"));
    assert_eq!((config.algorithm.name(), config.shm_method.name()), ("ring", "copy"));
    assert!(config.compare_calls && config.libraries.len() == 6);
    assert!(
        config
            .libraries
            .iter()
            .all(|(key, path)| path.display().to_string() == format!("/opt/{}/lib", key.replace("_library", "")))
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = format!("{:?}", with_file(SAMPLE, Config::builder(), &[]).unwrap());
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let shouted = SAMPLE.replace("backend = \"tcp\"", "  Backend   =  \" TCP \"").replace("2.5s", "2500 MS");
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), shouted.as_bytes(), &utf16] {
        assert_eq!(format!("{:?}", with_file(bytes, Config::builder(), &[]).unwrap()), expected);
    }
}

#[test]
fn the_builder_beats_the_environment_which_beats_the_file() {
    let variables =
        [("ANYCCL_BACKEND", "shm"), ("ANYCCL_TIMEOUT", "7"), ("RANK", "2"), ("ANYCCL_RANK", "3"), ("ANYCCL_TUNE", "")];
    let config = with_file(SAMPLE, Config::builder().timeout(Duration::from_micros(1500)), &variables).unwrap();
    assert_eq!(
        (config.timeout.as_micros(), config.backend.as_str(), config.rank, config.tune.name()),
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
    assert_eq!(build(Config::builder(), &[("ANYCCL_TIMEOUT", text)]).unwrap().timeout.as_millis(), millis);
}

#[rstest]
#[case("ANYCCL_TIMEOUT", "soon", "2.5s, 500ms")]
#[case("ANYCCL_TIMEOUT", "-1", "above zero")]
#[case("ANYCCL_TIMEOUT", "0", "above zero")]
#[case("ANYCCL_TIMEOUT", "nan", "above zero")]
#[case("ANYCCL_TUNE", "fast", "off, safe, full")]
#[case("ANYCCL_DEVICE", "cuda:x", "cuda:N")]
#[case("ANYCCL_EXACT_ORDER", "maybe", "true, false")]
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
#[case(b"host_id = '\xe9'", &["UTF-8"])]
#[case(&[b' '; (1 << 20) + 1], &["1 MiB"])]
fn a_bad_file_says_what_is_wrong(#[case] bytes: &[u8], #[case] words: &[&str]) {
    assert_refused(with_file(bytes, Config::builder(), &[]), words);
}

#[test]
fn settings_that_do_not_fit_together_are_refused() {
    assert_refused(build(Config::builder(), &[("RANK", "2"), ("WORLD_SIZE", "2")]), &["RANK is 2", "WORLD_SIZE"]);
    assert_refused(build(Config::builder(), &[("WORLD_SIZE", "2")]), &["RANK is not set"]);
    assert_refused(build(Config::builder().backend("nccl").set("device", "rocm"), &[]), &["expected cuda"]);
    assert_refused(build(Config::builder().set("colour", 1), &[]), &["colour", "timeout"]);
    assert_refused(build(Config::builder().file("missing.toml"), &[]), &["missing.toml", "cannot be read"]);
}

#[test]
fn the_manual_lists_every_key() {
    let manual = include_str!("../../../docs/settings.md");
    assert!(Key::ALL.iter().all(|key| manual.contains(&format!("| `{key}` |"))));
}
