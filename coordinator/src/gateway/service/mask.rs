//! Overwrites a token wherever a service sends it back, also when it is split between two pieces of a stream.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use memchr::memmem;
use percent_encoding::percent_decode;
use url::form_urlencoded::byte_serialize;

/// The ways in which a server is likely to write the token: as it is, in JSON and in a URL.
#[derive(Clone, Default)]
pub struct Mask(Vec<Vec<u8>>);

impl Mask {
    pub fn of(value: &str) -> Self {
        // A whole header's value may begin with a scheme, such as `Basic`.
        let token = value.rsplit(' ').next().unwrap_or(value);
        let mut forms = vec![token.to_owned(), token.replace('/', "\\/"), byte_serialize(token.as_bytes()).collect()];
        forms.sort();
        forms.dedup();
        Self(forms.into_iter().map(String::into_bytes).collect())
    }

    pub fn finds(&self, text: &[u8]) -> bool {
        let decoded = percent_decode(text).collect::<Vec<_>>().to_ascii_lowercase();
        self.0.iter().any(|form| memmem::find(&decoded, &form.to_ascii_lowercase()).is_some())
    }

    /// The stream keeps its length, and is held up only while a piece ends in what may be the start of the token.
    pub fn over<E>(self, pieces: impl Stream<Item = Result<Bytes, E>>) -> impl Stream<Item = Result<Bytes, E>> {
        let mut held = Vec::new();
        pieces.map(Some).chain(stream::iter([None])).map(move |piece| {
            let Some(piece) = piece else { return Ok(std::mem::take(&mut held).into()) };
            held.extend_from_slice(&piece?);
            Ok(cairn_shared::mask::release(&self.0, &mut held).into())
        })
    }
}

#[cfg(test)]
mod properties {
    use futures::TryStreamExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_token_is_hidden_however_the_stream_is_cut(pieces in prop::collection::vec("(a|b|c|ab|aabc){0,4}", 0..8)) {
            let source = stream::iter(pieces.clone()).map(|piece| Ok::<_, ()>(Bytes::from(piece)));
            let masked = futures::executor::block_on(Mask::of("aabc").over(source).try_collect::<Vec<_>>()).unwrap();
            prop_assert_eq!(masked.concat(), pieces.concat().replace("aabc", "****").into_bytes());
        }
    }
}
