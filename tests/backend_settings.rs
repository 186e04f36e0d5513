//! The settings of backends from other crates, the config file's name in errors, and the guide to writing a backend.

#[path = "../examples/backend.rs"]
#[expect(dead_code, reason = "the suite runs its `main`")]
mod example;

use std::net::TcpListener;
use std::process::Command;
use std::sync::Once;
use std::{env, fs, thread};

use anyccl::{Backend, Communicator, Config, ConfigBuilder, Error, ErrorKind, Group, Result};
use rstest::rstest;
use tempfile::TempDir;

use crate::example::SpoolBackend;

/// The example's transport under another name, with other settings.
struct Renamed(&'static str, &'static [&'static str]);

impl Backend for Renamed {
    fn name(&self) -> &str {
        self.0
    }

    fn settings(&self) -> &[&str] {
        self.1
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        SpoolBackend.connect(group, config)
    }
}

fn builder() -> ConfigBuilder {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| anyccl::register(SpoolBackend).unwrap());
    Config::builder().ignore_launcher()
}

/// A folder with the file `job.toml`. `FOLDER` in the text stands for the folder's path.
struct ConfigFile(TempDir);

impl ConfigFile {
    fn new(text: &str) -> Self {
        let file = Self(TempDir::new().unwrap());
        fs::write(file.path(), text.replace("FOLDER", file.0.path().to_str().unwrap())).unwrap();
        file
    }

    fn path(&self) -> String {
        self.0.path().join("job.toml").display().to_string()
    }

    fn builder(&self) -> ConfigBuilder {
        builder().file(self.path())
    }

    /// How an error refers to the file.
    fn mention(&self) -> String {
        format!("config file {}", self.path())
    }
}

fn connect(builder: ConfigBuilder) -> Result<Box<dyn Communicator>> {
    anyccl::connect(&builder.build()?)
}

#[track_caller]
fn assert_says(error: &Error, words: &[&str]) {
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
}

#[track_caller]
fn assert_refused(builder: ConfigBuilder, words: &[&str]) {
    let error = connect(builder).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert_says(&error, words);
}

/// Runs a test again in a process that has these variables, and returns its standard error. Returns `None` in that
/// process.
fn rerun_with(variables: &[(&str, &str)]) -> Option<String> {
    if env::var_os("IS_RERUN").is_some() {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env("IS_RERUN", "1");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{log}");
    Some(log)
}

#[test]
fn the_builder_beats_the_environment_which_beats_the_file() {
    if rerun_with(&[("ANYCCL_MY_NET_A", "2"), ("ANYCCL_MY_NET_B", " 2 "), ("ANYCCL_MY_NET_C", "")]).is_some() {
        return;
    }
    let file = ConfigFile::new("[my-net]\na = 1\nb = 1\nC = 1");
    let builder = file.builder().set("My-Net.a", 3);
    assert_eq!(builder.lookup("my-net.b").unwrap(), Some(("2".into(), "ANYCCL_MY_NET_B".into())));
    let config = builder.build().unwrap();
    let values = ["a", "b", "c", "d"].map(|name| config.backend_setting::<u8>(&format!("my-net.{name}")).unwrap());
    assert_eq!(values, [Some(3), Some(2), Some(1), None]);
}

#[rstest]
fn probe_and_connect_read_the_setting(
    #[values("[spool]\nfolder = 'FOLDER'", "spool.folder = 'FOLDER'", "'spool.folder' = 'FOLDER'")] text: &str,
) {
    let file = ConfigFile::new(text);
    let config = file.builder().backend("spool").build().unwrap();
    assert!(SpoolBackend.probe(&config).unwrap().contains(file.0.path().to_str().unwrap()));
    let _comm = anyccl::connect(&config).unwrap();
    assert_eq!(fs::read_dir(&file.0).unwrap().count(), 2, "the inbox is not beside the file");
}

#[test]
fn a_backend_may_be_registered_after_the_config_is_built() {
    let config = builder().backend("late").set("late.rails", 2).build().unwrap();
    anyccl::register(Renamed("late", &["rails"])).unwrap();
    assert_eq!(anyccl::connect(&config).unwrap().group().backend(), "late");
}

#[test]
fn a_misspelt_setting_is_refused_with_the_valid_ones() {
    let valid = "expected one of spool.folder, spool.sync";
    assert_refused(builder().backend("spool").set("spool.fodler", "a"), &["spool.fodler", valid]);
    assert_refused(builder().set("spol.folder", "a"), &["spol.folder", "spool"]);
    assert_refused(builder().set("spool_folder", "a"), &["spool_folder", "timeout", "BACKEND.NAME"]);
    assert_refused(builder().set("spool.", "a"), &["spool.", "BACKEND.NAME"]);
    let file = ConfigFile::new("[spool]\nfodler = 'a'");
    assert_refused(file.builder(), &[&file.mention(), "spool.fodler", valid]);
}

#[rstest]
#[case::below_a_table("[spool]\ntimeout = 3", "spool.timeout: unknown setting; put timeout above the first table")]
#[case::under_a_heading("[settings]\nbackend = 'spool'", "put backend above the first table")]
#[case::twice("'spool.sync' = true\n[Spool]\nsync = true", "spool.sync is set twice")]
#[case::list("[spool]\nfolder = ['a']", "spool.folder has type array")]
#[case::nested("[spool.a]\nb = 1", "spool.a has type table")]
fn a_misplaced_setting_is_refused(#[case] text: &str, #[case] words: &str) {
    let file = ConfigFile::new(text);
    assert_refused(file.builder(), &[&file.mention(), words]);
}

#[test]
fn a_bad_value_names_the_setting_and_its_source() {
    if rerun_with(&[("ANYCCL_SPOOL_SYNC", "maybe")]).is_none() {
        return assert_refused(builder().backend("spool"), &["ANYCCL_SPOOL_SYNC", "spool.sync", "`true` or `false`"]);
    }
    assert_refused(builder().backend("spool").set("spool.sync", 7), &["spool.sync", "`true` or `false`"]);
    let file = ConfigFile::new("[spool]\nsync = 'maybe'");
    assert_refused(file.builder().backend("spool"), &[&file.mention(), "spool.sync", "`true` or `false`"]);
}

#[test]
fn settings_of_other_backends_do_no_harm_and_unknown_ones_warn_once() {
    let Some(log) = rerun_with(&[("ANYCCL_SPOOL_SYNC", "maybe"), ("ANYCCL_SPOOL_SINK", "true")]) else {
        let file = ConfigFile::new("[spool]\nsync = 'maybe'\n[absent]\nrails = 2\ntimeout = 3");
        return drop(anyccl::connect_local(&file.builder().build().unwrap(), 3).unwrap());
    };
    for warning in ["ANYCCL_SPOOL_SINK is ignored", "spool.folder, spool.sync", "absent.rails is ignored"] {
        assert_eq!(log.matches(warning).count(), 1, "{warning}: {log}");
    }
    assert!(!log.contains("ANYCCL_SPOOL_SYNC"), "{log}");
}

#[test]
fn a_misspelt_variable_is_pointed_out_when_building_fails() {
    let Some(log) = rerun_with(&[("ANYCCL_RNAK", "1")]) else {
        return assert_refused(builder().world_size(2), &["RANK is not set"]);
    };
    assert!(log.contains("ANYCCL_RNAK"), "{log}");
}

#[test]
fn no_message_shows_a_backends_value() {
    if let Some(log) = rerun_with(&[("ANYCCL_VAULT_PIN", "sesame")]) {
        return assert!(!log.contains("sesame"), "{log}");
    }
    let file = ConfigFile::new("[vault]\nkey = 'sesame'");
    let builder = file.builder().set("vault.token", "sesame");
    let config = builder.clone().build().unwrap();
    let texts = [
        format!("{builder:?}"),
        format!("{config:?}"),
        config.backend_setting::<u8>("vault.token").unwrap_err().to_string(),
        anyccl::connect(&config).unwrap_err().to_string(),
    ];
    assert!(texts.iter().all(|text| text.contains("vault.token") && !text.contains("sesame")), "{texts:#?}");
    connect(file.builder()).unwrap();
}

#[test]
fn a_setting_needs_a_variable_of_its_own() {
    anyccl::register(Renamed("one-two", &["three"])).unwrap();
    for (backend, words) in [
        (Renamed("host", &["id"]), "ANYCCL_HOST_ID is taken"),
        (Renamed("replace", &["gloo"]), "ANYCCL_REPLACE_GLOO is taken"),
        (Renamed("one", &["two_three"]), "ANYCCL_ONE_TWO_THREE is taken"),
        (Renamed("spaced", &["a b"]), "letters, digits"),
    ] {
        assert_says(&anyccl::register(backend).unwrap_err(), &[words]);
    }
}

/// Rank 0 of two, on loopback. The other rank never starts.
const RANK_0: &str = "rank = 0\nworld_size = 2\ninterface = '127.0.0.1'\n";
const IN_FOLDER: &str = "rendezvous = 'file://FOLDER'\n";

#[rstest]
#[case::unparsable("radix = 1", "radix", "2 to 64")]
#[case::rank_beyond_size("rank = 2\nworld_size = 2", "sets rank, world_size", "RANK is 2")]
#[case::no_rank("world_size = 2", "sets world_size", "RANK is not set")]
#[case::half_of_tls("tls_key = 'a'", "sets tls_key", "all three")]
#[case::wrong_vendor("backend = 'nccl'\ndevice = 'rocm'", "sets backend, device", "expected cuda")]
#[case::unknown_backend("backend = 'mpi'", "backend = \"mpi\"", "expected one of auto")]
#[case::missing_library("backend = 'nccl'\nnccl_library = 'FOLDER'\ncuda_library = 'FOLDER'", "sets backend", "")]
#[case::missing_device("device = 'cuda'\ncuda_library = 'FOLDER'", "sets device, cuda_library", "")]
#[case::backends_own("backend = 'spool'\nspool.folder = 'FOLDER/missing'", "spool.folder)", "cannot write")]
#[case::no_port(RANK_0, "sets world_size", "MASTER_PORT is not set")]
#[case::taken_port(&format!("{RANK_0}master_port = TAKEN"), "sets master_port", "cannot listen")]
#[case::full_range(&format!("{RANK_0}{IN_FOLDER}port_range = 'TAKEN-TAKEN'"), "sets port_range", "no free port")]
#[case::interface(&format!("{}{IN_FOLDER}", RANK_0.replace("127.0.0.1", "nonesuch0")), "sets interface", "no address")]
#[case::folder(&format!("{RANK_0}rendezvous = 'file://FOLDER/job.toml/a'"), "sets rendezvous", "cannot use the folder")]
#[case::redis(&format!("{RANK_0}rendezvous = 'redis://['"), "rendezvous)", "redis://")]
#[case::tls(&format!("{RANK_0}{IN_FOLDER}tls_cert = 'a'\ntls_key = 'a'\ntls_ca = 'a'"), "sets tls_cert, tls_key", "")]
#[case::timeout(&format!("{RANK_0}{IN_FOLDER}timeout = '1ms'"), "sets world_size, timeout", "did not arrive")]
fn an_error_that_the_file_causes_names_it(#[case] text: &str, #[case] settings: &str, #[case] reason: &str) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let file = ConfigFile::new(&text.replace("TAKEN", &taken.local_addr().unwrap().port().to_string()));
    let error = connect(file.builder()).unwrap_err();
    assert_says(&error, &[settings, reason]);
    assert_eq!(error.to_string().matches(&file.mention()).count(), 1, "{error}");
}

#[test]
fn a_setting_that_differs_between_ranks_names_the_file_that_has_it() {
    let file = ConfigFile::new(&format!("{RANK_0}{IN_FOLDER}radix = 8"));
    let errors = thread::scope(|scope| {
        let ranks = [file.builder(), file.builder().rank(1).set("radix", 2)];
        ranks.map(|builder| scope.spawn(|| connect(builder).unwrap_err())).map(|rank| rank.join().unwrap())
    });
    assert_says(&errors[0], &["radix is 8 on rank 0", &format!("{} sets radix", file.mention())]);
    assert!(!errors[1].to_string().contains("config file"), "{}", errors[1]);
}

#[test]
fn an_overridden_file_is_not_blamed() {
    let file = ConfigFile::new("backend = 'spool'\nradix = 8");
    let error = connect(file.builder().backend("mpi")).unwrap_err();
    assert!(!error.to_string().contains("config file"), "{error}");
}

#[test]
fn the_guides_backend_runs() {
    let ranks = anyccl::connect_local(&builder().backend("spool").set("spool.sync", true).build().unwrap(), 3).unwrap();
    let threads: Vec<_> = ranks.into_iter().map(|comm| thread::spawn(|| example::exercise(comm))).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
}

#[test]
fn the_guides_code_is_quoted_from_the_example() {
    let without_indents = |code: &str| code.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let example = without_indents(include_str!("../examples/backend.rs"));
    let blocks: Vec<_> = include_str!("../docs/writing-a-backend.md").split("```rust").skip(1).collect();
    assert!(blocks.len() > 5);
    for block in blocks.iter().map(|block| without_indents(block.split("```").next().unwrap().trim())) {
        assert!(example.contains(&block), "this is not in examples/backend.rs:\n{block}");
    }
}
