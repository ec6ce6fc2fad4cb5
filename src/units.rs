//! Quantities with their units, so that one kind cannot be passed for another.

use bytemuck::{Pod, Zeroable};
use std::iter::Sum;
use std::marker::PhantomData;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub, SubAssign};

/// An amount in the unit `U`. Dividing two amounts of one unit gives a plain number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct Amount<U>(pub f64, PhantomData<U>);

/// The marker types that tell amounts apart.
pub mod unit {
    macro_rules! units {
        ($($name:ident $(<$of:ident>)?),*) => {$(
            #[repr(transparent)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, bytemuck::Pod, bytemuck::Zeroable)]
            pub struct $name$(<$of>($of))?;
        )*};
    }
    units!(Second, Token, Request, PerSecond<U>);
}

/// A time on the host's monotonic clock, or a span of it.
pub type Seconds = Amount<unit::Second>;
/// What quotas and the ceiling are charged in. A request costs one unless its rule says otherwise.
pub type Tokens = Amount<unit::Token>;
/// A number of requests. Means and bounds are fractional.
pub type Requests = Amount<unit::Request>;
pub type TokenRate = Amount<unit::PerSecond<unit::Token>>;
pub type RequestRate = Amount<unit::PerSecond<unit::Request>>;

pub const fn seconds(amount: f64) -> Seconds {
    Amount::new(amount)
}

pub const fn tokens(amount: f64) -> Tokens {
    Amount::new(amount)
}

pub const fn requests(amount: f64) -> Requests {
    Amount::new(amount)
}

impl<U> Amount<U> {
    pub const ZERO: Self = Self::new(0.0);
    pub const INFINITY: Self = Self::new(f64::INFINITY);

    pub const fn new(amount: f64) -> Self {
        Self(amount, PhantomData)
    }

    pub fn min(self, other: Self) -> Self {
        Self::new(self.0.min(other.0))
    }

    pub fn max(self, other: Self) -> Self {
        Self::new(self.0.max(other.0))
    }

    /// Unlike `f64::clamp` it cannot panic: `least` wins if the two cross.
    pub fn within(self, least: Self, most: Self) -> Self {
        self.min(most).max(least)
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    pub fn per(self, span: Seconds) -> Amount<unit::PerSecond<U>> {
        Amount::new(self.0 / span.0)
    }

    /// How long it takes to make this amount at `rate`.
    pub fn at(self, rate: Amount<unit::PerSecond<U>>) -> Seconds {
        seconds(self.0 / rate.0)
    }
}

impl<U> Mul<Seconds> for Amount<unit::PerSecond<U>> {
    type Output = Amount<U>;
    fn mul(self, span: Seconds) -> Amount<U> {
        Amount::new(self.0 * span.0)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident($other:pat_param = $of:ty => $value:expr) -> $output:ty, $wrap:expr;)*) => {$(
        impl<U> $operator<$of> for Amount<U> {
            type Output = $output;
            fn $method(self, $other: $of) -> $output {
                $wrap(self.0.$method($value))
            }
        }
    )*};
}

operators! {
    Add::add(other = Self => other.0) -> Self, Self::new;
    Sub::sub(other = Self => other.0) -> Self, Self::new;
    Mul::mul(factor = f64 => factor) -> Self, Self::new;
    Div::div(divisor = f64 => divisor) -> Self, Self::new;
    Div::div(other = Self => other.0) -> f64, f64::from;
}

impl<U> AddAssign for Amount<U> {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl<U> SubAssign for Amount<U> {
    fn sub_assign(&mut self, other: Self) {
        self.0 -= other.0;
    }
}

impl<U> Neg for Amount<U> {
    type Output = Self;
    fn neg(self) -> Self {
        Self::new(-self.0)
    }
}

impl<U> Sum for Amount<U> {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}
