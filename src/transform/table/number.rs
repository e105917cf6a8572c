//! A decimal number exactly as it was written, so that a conversion can tell whether it loses anything.

/// Beyond this a number's digits would take far more room than its text.
const MAX_DIGITS: i64 = 1000;
/// Enough to tell any two floats apart, so a printer that writes this many has added nothing.
const FLOAT_DIGITS: usize = 17;

/// `digits` times ten to the `exponent`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Number {
    is_negative: bool,
    /// With no leading zeros, so none at all for 0.
    digits: String,
    exponent: i64,
}

/// Ordered as the numbers' absolute values are.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Significand<'a> {
    /// The power of ten just above the first digit.
    magnitude: i64,
    /// With no leading or trailing zeros.
    digits: &'a str,
}

impl Number {
    /// JSON's grammar, in which `007` is no number: its zeros would be lost.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_negative = text.starts_with('-');
        let text = text.strip_prefix('-').unwrap_or(text);
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) =
            mantissa.split_once('.').map_or((mantissa, None), |(whole, fraction)| (whole, Some(fraction)));
        let are_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        if !are_digits(whole)
            || !fraction.is_none_or(are_digits)
            || (whole.len() > 1 && whole.starts_with('0'))
        {
            return None;
        }
        let fraction = fraction.unwrap_or_default();
        let digits = [whole, fraction].concat().trim_start_matches('0').to_owned();
        let exponent = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
        let is_bounded = digits.len() as i64 <= MAX_DIGITS && exponent.abs() <= MAX_DIGITS;
        is_bounded.then_some(Self { is_negative: is_negative && !digits.is_empty(), digits, exponent })
    }

    fn significant(&self) -> Significand<'_> {
        match self.digits.trim_end_matches('0') {
            "" => Significand { magnitude: i64::MIN, digits: "" },
            digits => Significand { magnitude: self.digits.len() as i64 + self.exponent, digits },
        }
    }

    /// This times ten to the `shift`, if that is a whole number.
    pub(crate) fn to_whole(&self, shift: i64) -> Option<i128> {
        let Significand { magnitude, digits } = self.significant();
        if digits.is_empty() {
            return Some(0);
        }
        let zeros = u32::try_from(magnitude + shift - digits.len() as i64).ok()?;
        let whole = digits.parse::<i128>().ok()?.checked_mul(10_i128.checked_pow(zeros)?)?;
        Some(if self.is_negative { -whole } else { whole })
    }

    pub(super) fn to_float(&self) -> Option<f64> {
        let float: f64 = self.to_string().parse().ok().filter(|float: &f64| float.is_finite())?;
        let digits = self.significant().digits.len();
        let reads_back =
            |text: String| Self::parse(&text).is_some_and(|other| other.significant() == self.significant());
        let is_exact = digits <= 15 && (float.is_normal() || digits == 0)
            || reads_back(format!("{float:e}"))
            || (digits <= FLOAT_DIGITS || self.exponent >= 0)
                && reads_back(format!("{float:.*e}", digits - 1));
        is_exact.then_some(float)
    }

    /// The same number with no zeros at the end of its fraction.
    pub(crate) fn without_trailing_zeros(&self) -> Self {
        let Significand { magnitude, digits } = self.significant();
        let exponent = if digits.is_empty() { 0 } else { magnitude - digits.len() as i64 };
        Self { is_negative: self.is_negative, digits: digits.into(), exponent }
    }

    pub(crate) fn is_below(&self, other: &Self) -> bool {
        match (self.is_negative, other.is_negative) {
            (false, false) => self.significant() < other.significant(),
            (true, true) => self.significant() > other.significant(),
            (is_negative, _) => is_negative,
        }
    }
}

/// With no exponent, and with the places that it was written with.
impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sign = if self.is_negative { "-" } else { "" };
        let places = self.exponent.min(0).unsigned_abs() as usize;
        let zeros = if self.digits.is_empty() { 0 } else { self.exponent.max(0) as usize };
        let digits = format!("{:0>width$}{}", self.digits, "0".repeat(zeros), width = places + 1);
        match digits.split_at(digits.len() - places) {
            (whole, "") => write!(f, "{sign}{whole}"),
            (whole, fraction) => write!(f, "{sign}{whole}.{fraction}"),
        }
    }
}
