//! A store in a Redis server. A key is deleted once the job has formed, and expires if its writer has crashed.

use std::sync::Mutex;
use std::time::Duration;

use redis::{Client, Commands, Connection};

use super::Store;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result, error};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub(crate) struct RedisStore {
    connection: Mutex<Connection>,
    /// The server's address for messages, without the password.
    address: String,
    lifetime: Duration,
    /// The last key and value that were set. The key is deleted on drop if it still holds that value.
    written: Mutex<Option<(String, Vec<u8>)>>,
}

fn failure(address: &str, cause: &redis::RedisError) -> Error {
    error!(Unavailable, "cannot use Redis at {address}: {cause}")
}

impl RedisStore {
    pub fn open(url: &str, lifetime: Duration) -> Result<Self> {
        let malformed =
            |_| error!(InvalidArgument, "rendezvous is malformed; expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]");
        let client = Client::open(url).map_err(malformed)?;
        let address = client.get_connection_info().addr().to_string();
        let connection = client.get_connection_with_timeout(ANSWER_WITHIN).and_then(|connection| {
            connection.set_read_timeout(Some(ANSWER_WITHIN))?;
            connection.set_write_timeout(Some(ANSWER_WITHIN)).map(|()| connection)
        });
        let connection = Mutex::new(connection.map_err(|cause| failure(&address, &cause))?);
        Ok(Self { connection, address, lifetime, written: Mutex::new(None) })
    }
}

impl Store for RedisStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let seconds = self.lifetime.as_secs().min(u32::MAX.into()) + 60;
        *lock(&self.written) = Some((key.into(), value.into()));
        lock(&self.connection).set_ex(key, value, seconds).map_err(|cause| failure(&self.address, &cause))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        lock(&self.connection).get(key).map_err(|cause| failure(&self.address, &cause))
    }
}

impl Drop for RedisStore {
    fn drop(&mut self) {
        let written = lock(&self.written).take();
        if let Some((key, _)) =
            written.filter(|(key, value)| self.get(key).is_ok_and(|now| now.as_ref() == Some(value)))
        {
            let _: redis::RedisResult<()> = lock(&self.connection).del(key);
        }
    }
}
