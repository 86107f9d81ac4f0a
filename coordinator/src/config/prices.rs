//! What models cost. `prices.toml` has the list prices, and the configuration's `[prices]` overrides them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{InvalidSetting, check};
use crate::model::{Money, Tokens};

/// The entry for every model that has none of its own.
const UNKNOWN: &str = "unknown";
const MAX_USD_PER_MILLION: f64 = 10_000.0;

static LISTED: LazyLock<BTreeMap<String, Price>> =
    LazyLock::new(|| toml::from_str(include_str!("prices.toml")).expect("a test parses prices.toml"));

/// In US dollars for a million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// These default to a tenth of `input`, to 1.25 times it and to twice it.
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
    pub cache_write_1h: Option<f64>,
    pub long_context: Option<LongContext>,
}

/// A request with more than `above` tokens of input costs these multiples of the usual prices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongContext {
    pub above: u32,
    pub input: f64,
    pub output: f64,
}

/// The administrator's prices, by model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Prices(BTreeMap<String, Price>);

impl Prices {
    /// `None` if the model has no price under its own name, nor under its maker's name for it.
    pub fn of(&self, model: &str) -> Option<Price> {
        let names = [model, makers_name(model)].into_iter().filter(|name| *name != UNKNOWN);
        [&self.0, &*LISTED].into_iter().find_map(|table| names.clone().find_map(|name| table.get(name))).copied()
    }

    pub fn of_unknown_models(&self) -> Price {
        self.0.get(UNKNOWN).copied().unwrap_or(LISTED[UNKNOWN])
    }

    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        self.0.iter().try_for_each(|(model, price)| price.validate().map_err(|invalid| invalid.within("prices", model)))
    }
}

impl Price {
    pub fn cost(&self, tokens: &Tokens) -> Money {
        let long = self.long_context.filter(|long| tokens.all_input() > i64::from(long.above));
        let input = tokens.input as f64 * self.input
            + tokens.cache_read as f64 * self.cache_read.unwrap_or(self.input / 10.0)
            + (tokens.cache_write - tokens.cache_write_1h) as f64 * self.cache_write.unwrap_or(self.input * 1.25)
            + tokens.cache_write_1h as f64 * self.cache_write_1h.unwrap_or(self.input * 2.0);
        let output = tokens.output as f64 * self.output;
        Money::from_usd(long.map_or(input + output, |long| input * long.input + output * long.output) / 1e6)
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        for (key, usd) in [
            ("input", Some(self.input)),
            ("output", Some(self.output)),
            ("cache_read", self.cache_read),
            ("cache_write", self.cache_write),
            ("cache_write_1h", self.cache_write_1h),
        ] {
            let is_sane = usd.is_none_or(|usd| (0.0..=MAX_USD_PER_MILLION).contains(&usd));
            check(is_sane, key, "must be US dollars for a million tokens, from 0 to 10000")?;
        }
        let are_multiples = |long: LongContext| [long.input, long.output].iter().all(|it| (1.0..=100.0).contains(it));
        check(self.long_context.is_none_or(are_multiples), "long_context", "must have multiples from 1 to 100")
    }
}

/// `claude-haiku-4-5` for `eu.anthropic.claude-haiku-4-5-20251001-v1:0`, and `gpt-5.5` for `openai/gpt-5.5-2026-04-23`.
fn makers_name(model: &str) -> &str {
    let name = model.rsplit('/').next().unwrap_or(model);
    let name = name.rsplit("anthropic.").next().unwrap_or(name);
    let name = name.split([':', '@', '[']).next().unwrap_or(name);
    let name = name.strip_suffix("-v1").unwrap_or(name);
    let is_date = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    match name.rfind("-20") {
        Some(at) if name.len() - at >= "-20251001".len() && is_date(&name[at..]) => &name[..at],
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_priced_under_any_of_its_names_and_an_override_wins() {
        Prices(LISTED.clone()).validate().unwrap();
        let prices: Prices = toml::from_str("claude-haiku-4-5 = { input = 7, output = 8 }").unwrap();
        for (model, input) in [
            ("eu.anthropic.claude-haiku-4-5-20251001-v1:0", Some(7.0)),
            ("arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-4-6-v1", Some(5.0)),
            ("openai/gpt-5.5-2026-04-23", Some(5.0)),
            ("claude-opus-5-6[1m]", Some(4.0)),
            ("gpt-5.5-turbo", None),
            ("gpt-oss-20b", None),
            ("unknown", None),
        ] {
            assert_eq!(prices.of(model).map(|price| price.input), input, "{model}");
        }
    }

    #[test]
    fn each_kind_of_token_has_its_price() {
        let tokens = Tokens { input: 1000, output: 100, cache_read: 10_000, cache_write: 3000, cache_write_1h: 1000 };
        let cost = |model, tokens| Prices::default().of(model).unwrap().cost(&tokens).usd();
        assert_eq!(cost("claude-opus-5-6", tokens), 0.026);
        assert_eq!(cost("gpt-5.5", Tokens { input: 300_000, output: 1000, ..Tokens::default() }), 3.045);
    }
}
