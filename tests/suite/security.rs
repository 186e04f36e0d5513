//! The job's secret, and TLS.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;

use anyccl::{ConfigBuilder, ErrorKind};
use rstest::rstest;

use crate::connecting::join;
use crate::groups::exercise;
use crate::support::processes::Port;
use crate::support::{PATIENCE, assert_error, builder, each_on_a_thread};

const SECRET: &str = "correct-horse-battery-staple";

/// Returns all that the process logs, at any level, while `body` runs. A process can call this only once.
pub fn capture_log(body: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(Mutex::new(file.reopen().unwrap()))
        .init();
    body();
    std::fs::read_to_string(file).unwrap()
}

fn member(rank: usize, port: u16) -> ConfigBuilder {
    builder("tcp").rank(rank).world_size(2).master("127.0.0.1", port)
}

/// Checks that a rank with the `wrong` settings is refused with `words`, and that the job then forms with the `right` ones.
fn assert_refused(
    right: impl Fn(ConfigBuilder) -> ConfigBuilder + Sync,
    wrong: impl Fn(ConfigBuilder) -> ConfigBuilder + Sync,
    words: &[&str],
) {
    let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
    for url in [format!("tcp://127.0.0.1:{}", port.number()), format!("file://{}", folder.path().display())] {
        each_on_a_thread(0..2, |rank| {
            let base = member(rank, port.number()).set("rendezvous", &url);
            if rank == 1 {
                assert_error(&join(wrong(base.clone())).unwrap_err(), ErrorKind::Mismatch, words);
            }
            exercise(&mut *join(right(base)).unwrap(), 100, 0);
        });
    }
}

#[rstest]
#[case::another(Some(SECRET), Some("correct-horse-battery-stapler"))]
#[case::none(Some(SECRET), None)]
#[case::one_too_many(None, Some(SECRET))]
fn a_rank_with_the_wrong_secret_is_refused(#[case] right: Option<&str>, #[case] wrong: Option<&str>) {
    let with = |secret: Option<&str>, builder: ConfigBuilder| {
        secret.iter().fold(builder, |builder, secret| builder.set("secret", secret))
    };
    assert_refused(|builder| with(right, builder), |builder| with(wrong, builder), &["ANYCCL_SECRET"]);
}

/// Forwards one connection to `port`, and returns what its client and its server sent.
fn relay(listener: &TcpListener, port: u16) -> Option<[Vec<u8>; 2]> {
    let (client, server) = (listener.accept().ok()?.0, TcpStream::connect(("127.0.0.1", port)).ok()?);
    let pass = |(mut from, mut to): (&TcpStream, &TcpStream)| {
        let (mut bytes, mut piece) = (Vec::new(), [0; 512]);
        while let Ok(count @ 1..) = from.read(&mut piece) {
            bytes.extend(&piece[..count]);
            let _ = to.write_all(&piece[..count]);
        }
        let _ = to.shutdown(Shutdown::Write);
        bytes
    };
    each_on_a_thread([(&client, &server), (&server, &client)], pass).try_into().ok()
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn the_secret_is_never_sent_or_logged_and_a_proof_works_once() {
    crate::support::processes::in_each_rank(|| {
        let log = capture_log(|| {
            let (port, proxy) = (Port::reserve(), TcpListener::bind("127.0.0.1:0").unwrap());
            let start =
                |rank, port| thread::spawn(move || join(member(rank, port).set("secret", SECRET).set("world_size", 3)));
            let mut ranks = vec![start(0, port.number()), start(1, proxy.local_addr().unwrap().port())];
            let has_invitation =
                |bytes: &[Vec<u8>; 2]| bytes[1].rsplit(|&byte| byte == b'l').count() > 1 && bytes[1].len() > 95;
            let [request, response] =
                std::iter::repeat_with(|| relay(&proxy, port.number())).flatten().find(has_invitation).unwrap();
            assert!(contains(&request, "invitation") && !contains(&request, SECRET) && !contains(&response, SECRET));

            let (mut replay, mut answer) = (TcpStream::connect(("127.0.0.1", port.number())).unwrap(), Vec::new());
            replay.set_read_timeout(Some(PATIENCE)).and_then(|()| replay.write_all(&request)).unwrap();
            let _ = replay.read_to_end(&mut answer);
            assert!(contains(&answer, "accs") && !contains(&answer, "accl"), "a replay was answered");

            let number = port.number();
            thread::spawn(move || std::iter::repeat_with(|| relay(&proxy, number)).for_each(drop));
            ranks.push(start(2, number));
            ranks.into_iter().for_each(|rank| drop(rank.join().unwrap().unwrap()));
        });
        assert!(log.contains("connected as") && !log.contains(SECRET));
    });
    crate::support::processes::Job::start("", 1).join_all();
}

#[rstest]
fn every_link_works_with_a_secret(#[values("tcp", "hybrid hosts=abaa")] setup: &str) {
    crate::support::on_threads(&format!("{setup} secret={SECRET}"), 5, |comm| {
        exercise(&mut *comm.split(Some(comm.rank() as u32 % 2), 0).unwrap().unwrap(), 1000, 0);
        exercise(&mut *comm.shrink(&[]).unwrap(), 1000, 0);
    });
}

#[cfg(feature = "tls")]
mod tls {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    use tempfile::TempDir;

    use super::*;
    use crate::support::{on_threads, settings};

    /// Makes a folder with a new certificate authority, and a certificate and key that it has signed.
    fn credentials() -> TempDir {
        let (folder, key, mut parameters) =
            (TempDir::new().unwrap(), KeyPair::generate().unwrap(), CertificateParams::default());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let certificate = CertificateParams::new(["any-name".into()]).unwrap().signed_by(&key, &authority).unwrap();
        for (name, text) in [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        folder
    }

    fn files(own: &TempDir, trusted: &TempDir) -> String {
        format!("tls_cert={0}/cert tls_key={0}/key tls_ca={1}/ca", own.path().display(), trusted.path().display())
    }

    fn with(setup: &str, builder: ConfigBuilder) -> ConfigBuilder {
        settings(setup).fold(builder, |builder, (key, value)| builder.set(key, value))
    }

    #[rstest]
    fn everything_works(#[values("tcp", "hybrid hosts=abaa secret=0123456789abcdef")] setup: &str) {
        let ours = credentials();
        on_threads(&format!("{setup} {}", files(&ours, &ours)), 4, |comm| {
            [0, 1, 5000, 300_001].into_iter().for_each(|count| exercise(comm, count, 0));
            let worker = anyccl::Worker::new(comm.split(Some(0), 0).unwrap().unwrap()).unwrap();
            let incoming = worker.recv_any(vec![0u8; 9 << 20], 0);
            worker.send(vec![7u8; 9 << 20], worker.rank() ^ 1, 0).wait().unwrap();
            assert!(incoming.wait().unwrap() == (vec![7; 9 << 20], worker.rank() ^ 1));
        });
    }

    #[cfg(target_os = "linux")]
    #[rstest]
    fn data_on_the_wire_is_encrypted(#[values(true, false)] has_tls: bool) {
        crate::support::processes::in_each_rank(|| {
            let (ours, text, step) = (credentials(), "plain as day", std::sync::Barrier::new(2));
            let setup = format!("tcp {}", if has_tls { files(&ours, &ours) } else { String::new() });
            on_threads(&setup, 2, |comm| {
                if comm.rank() == 0 {
                    comm.send(anyccl::Buf::new(text.as_bytes()), 1).unwrap();
                    assert_eq!(crate::support::links::all().iter().any(|link| contains(&link.peek(), text)), !has_tls);
                }
                step.wait();
            });
        });
        crate::support::processes::Job::start("", 1).join_all();
    }

    #[rstest]
    #[case::unknown_to_the_job(true, "theirs ours", "TLS failed")]
    #[case::does_not_know_the_job(true, "ours theirs", "TLS failed")]
    #[case::without_tls(true, "", "using TLS")]
    #[case::alone_with_tls(false, "ours ours", "TLS failed")]
    fn a_rank_with_the_wrong_credentials_is_refused(#[case] has_tls: bool, #[case] wrong: &str, #[case] says: &str) {
        let (ours, theirs) = (credentials(), credentials());
        let pick = |name| if name == "ours" { &ours } else { &theirs };
        let right = if has_tls { files(&ours, &ours) } else { String::new() };
        let wrong = wrong.split_once(' ').map_or(String::new(), |(own, trusted)| files(pick(own), pick(trusted)));
        assert_refused(|builder| with(&right, builder), |builder| with(&wrong, builder), &[says]);
    }

    #[test]
    fn a_file_that_does_not_fit_is_named() {
        let (ours, theirs) = (credentials(), credentials());
        for (setting, path) in [
            ("tls_cert", ours.path().join("key")),
            ("tls_key", theirs.path().join("key")),
            ("tls_ca", "missing".into()),
        ] {
            let error = join(with(&files(&ours, &ours), member(0, 1)).set(setting, path.display())).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &[setting]);
        }
    }
}
