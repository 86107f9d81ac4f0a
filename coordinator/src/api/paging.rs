//! Pages of a listing. A token is the key of the last item, so pages stay right while items come and go.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use cairn_shared::limits::MIB;
use cairn_shared::{Failure, Reason};
use prost::Message;

use crate::model::Number;
use crate::support::time::Millis;

/// The bytes of rows that a listing asks the database for. [`Page::fill`] ends a page once it reaches half of this, so
/// a read that this limit cut short still fills a page, and is not mistaken for the end of the listing.
pub const PAGE_BYTES: usize = MIB / 2;

pub struct Page {
    pub size: usize,
    /// The key of the last item of the page before. Empty for the first page.
    pub after: Vec<u8>,
}

impl Page {
    pub fn new(page_size: i32, page_token: &str) -> Result<Self, Failure> {
        let size = match usize::try_from(page_size) {
            Ok(0) => 100,
            Ok(size) => size.min(1000),
            Err(_) => return Err(Reason::InvalidArgument.because("page_size cannot be negative")),
        };
        Ok(Self { size, after: BASE64_URL_SAFE_NO_PAD.decode(page_token).map_err(|_| bad_token())? })
    }

    /// How many items to fetch: one more than the page holds, to learn whether another follows.
    pub fn limit(&self) -> usize {
        self.size + 1
    }

    /// The name to continue after, in a listing that is sorted by name.
    pub fn after_name(&self) -> Result<&str, Failure> {
        std::str::from_utf8(&self.after).ok().filter(|name| !name.contains('\0')).ok_or_else(bad_token)
    }

    /// The number to continue below, in a listing that is sorted by number, highest first.
    pub fn before_number<N: Number>(&self) -> Result<N, Failure> {
        let number =
            if self.after.is_empty() { i64::MAX } else { self.after_name()?.parse().map_err(|_| bad_token())? };
        Ok(N::new(number))
    }

    /// The time and the rest of the key to continue below, in a listing that is sorted by those, newest first.
    pub fn before_time<T: FromStr + Default>(&self) -> Result<(Millis, T), Failure> {
        if self.after.is_empty() {
            return Ok((Millis::MAX, T::default()));
        }
        let parts = self.after_name()?.split_once(' ');
        parts.and_then(|(time, rest)| time.parse().ok().zip(rest.parse().ok())).ok_or_else(bad_token)
    }

    /// Takes one page from `(key, item)` pairs. Also returns the next page's token, which is empty if the items ran
    /// out.
    pub fn fill<K: AsRef<[u8]>, M: Message>(&self, items: impl IntoIterator<Item = (K, M)>) -> (Vec<M>, String) {
        let (mut page, mut bytes, mut token) = (Vec::new(), 0, String::new());
        for (key, item) in items {
            if page.len() == self.size {
                return (page, token);
            }
            bytes += item.encoded_len();
            token = BASE64_URL_SAFE_NO_PAD.encode(key);
            page.push(item);
            if bytes >= PAGE_BYTES / 2 {
                return (page, token);
            }
        }
        (page, String::new())
    }
}

fn bad_token() -> Failure {
    Reason::InvalidArgument.because("page_token is not one that this listing returned; start again without it")
}
