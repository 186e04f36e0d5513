//! A client of the store that torchrun's agent serves on the master port, as in PyTorch 2.2 and later.
//!
//! A request is a byte for its kind, and then its arguments. A string is its 64-bit length and its bytes. Numbers are
//! in the host's byte order.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use super::{MAX_VALUE, Store, resolve};
use crate::bootstrap::net;
use crate::platform::sync::lock;
use crate::types::error::{Result, error};

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const VALIDATION_MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;

pub(crate) struct TorchStore {
    stream: Mutex<TcpStream>,
    place: String,
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl TorchStore {
    /// Connects without retrying, since the agent listens before it starts any rank.
    pub fn open(host: &str, port: u16) -> Result<Self> {
        let (place, mut outcome) = (format!("{host} port {port}"), Err(io::ErrorKind::NotFound.into()));
        for address in resolve(host, port)? {
            outcome =
                outcome.or_else(|_: io::Error| TcpStream::connect_timeout(&net::callable(address), ANSWER_WITHIN));
        }
        let greeted = outcome.and_then(|mut stream| {
            stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(ANSWER_WITHIN)))?;
            stream.write_all(&[&[VALIDATE][..], &VALIDATION_MAGIC.to_ne_bytes()].concat()).map(|()| stream)
        });
        Ok(Self { stream: Mutex::new(greeted.map_err(|cause| Self::failure(&place, &cause))?), place })
    }

    fn failure(place: &str, cause: &io::Error) -> crate::types::error::Error {
        error!(Unavailable, "cannot use torchrun's store at {place}: {cause}; it needs PyTorch 2.2 or later")
    }

    fn look_up(stream: &mut TcpStream, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        // The server treats a GET of a missing key as an error.
        let (mut answer, mut length) = ([0], [0; 8]);
        stream.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &string(key)].concat())?;
        stream.read_exact(&mut answer)?;
        if answer != [READY] {
            return Ok(None);
        }
        stream.write_all(&[&[GET][..], &string(key)].concat()).and_then(|()| stream.read_exact(&mut length))?;
        let length = Some(u64::from_ne_bytes(length)).filter(|&length| length <= MAX_VALUE);
        let mut value = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
        stream.read_exact(&mut value).map(|()| Some(value))
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let request = [&[SET][..], &string(key.as_bytes()), &string(value)].concat();
        lock(&self.stream).write_all(&request).map_err(|cause| Self::failure(&self.place, &cause))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Self::look_up(&mut lock(&self.stream), key.as_bytes()).map_err(|cause| Self::failure(&self.place, &cause))
    }
}
