//! Hides secrets in a stream, also when one is split between two pieces.

use memchr::memmem;

/// Overwrites each of `secrets` in `held` with stars, and takes out all that can be passed on. What may be the start of
/// a secret is left for the next call.
pub fn release(secrets: &[Vec<u8>], held: &mut Vec<u8>) -> Vec<u8> {
    for secret in secrets {
        for start in memmem::find_iter(held, secret).collect::<Vec<_>>() {
            held[start..start + secret.len()].fill(b'*');
        }
    }
    let begun = |secret: &Vec<u8>| (1..secret.len()).rfind(|length| held.ends_with(&secret[..*length]));
    let doubtful = held.split_off(held.len() - secrets.iter().filter_map(begun).max().unwrap_or(0));
    std::mem::replace(held, doubtful)
}
