//! Accounting of bytes and requests. Any quota may use idle capacity, and none can use all of it.
//!
//! A quota may use at most a fixed multiple of what is still free (the "dynamic threshold" of switch buffers). So one
//! stalled quota stops at 3/4 of the requests, and two at 6/7. Quotas nest, and each level divides what is available
//! to the level above: the account; then the path until the body names the route; from then on the routes that have
//! the same sinks, and the route.

use std::collections::BTreeSet;

use foldhash::HashMap;

/// A quota may use this multiple of the requests that remain free.
const REQUEST_THRESHOLD_FACTOR: usize = 3;
/// The same for bytes. With the default limit, two stalled quotas leave enough for a message of 10 MB.
const BYTE_THRESHOLD_FACTOR: usize = 2;

/// An amount of each resource.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ResourceUsage {
    pub(crate) requests: usize,
    pub(crate) bytes: usize,
    /// What the HTTP layer buffers for requests that wait for bytes.
    pub(super) buffered: usize,
}

impl ResourceUsage {
    fn combine(&mut self, other: ResourceUsage, operation: impl Fn(usize, usize) -> usize) {
        self.requests = operation(self.requests, other.requests);
        self.bytes = operation(self.bytes, other.bytes);
        self.buffered = operation(self.buffered, other.buffered);
    }
}

/// Identifies a quota across reloads.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum QuotaName {
    /// Messages that arrive without a token.
    Anonymous,
    Account(String),
    /// `None` for the routes that set no path.
    Path(Option<String>),
    Sinks(BTreeSet<String>),
    Route(String),
}

/// An account, a path, a set of sinks or a route.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct QuotaKey {
    index: usize,
    /// False for the only quota at its level, to which no threshold applies.
    has_siblings: bool,
}

/// The quotas that a route's messages count against, besides the sender's account.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RouteQuota {
    pub(crate) sinks: QuotaKey,
    pub(crate) route: QuotaKey,
    pub(crate) max_messages: Option<usize>,
}

/// One request's usage, and the quotas that it counts against.
#[derive(Debug, Clone, Copy)]
pub(super) struct Allocation {
    pub(super) account: QuotaKey,
    pub(super) path: Option<QuotaKey>,
    pub(super) route_quota: Option<RouteQuota>,
    pub(super) usage: ResourceUsage,
}

impl Allocation {
    pub(super) fn empty(account: QuotaKey, path: Option<QuotaKey>) -> Self {
        Self { account, path, route_quota: None, usage: ResourceUsage::default() }
    }

    fn quota_keys(&self) -> [Option<QuotaKey>; 3] {
        [
            Some(self.account),
            self.route_quota.map(|route_quota| route_quota.sinks).or(self.path),
            self.route_quota.map(|route_quota| route_quota.route),
        ]
    }
}

/// The limit that refused an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LimitExceeded {
    Requests,
    Bytes,
    Messages,
}

pub(super) struct Budget {
    limit: ResourceUsage,
    used: ResourceUsage,
    quota_usage: Vec<ResourceUsage>,
    indices: HashMap<QuotaName, usize>,
}

impl Budget {
    pub(super) fn new(limit: ResourceUsage) -> Self {
        Self { limit, used: ResourceUsage::default(), quota_usage: Vec::new(), indices: HashMap::default() }
    }

    /// Finds or creates the quota of `name`. Its usage survives a reload.
    pub(super) fn quota_key(&mut self, name: QuotaName, has_siblings: bool) -> QuotaKey {
        let index = *self.indices.entry(name).or_insert_with(|| {
            self.quota_usage.push(ResourceUsage::default());
            self.quota_usage.len() - 1
        });
        QuotaKey { index, has_siblings }
    }

    pub(super) fn quota_usage(&self, quota_key: QuotaKey) -> ResourceUsage {
        self.quota_usage[quota_key.index]
    }

    pub(super) fn total_usage(&self) -> ResourceUsage {
        self.used
    }

    pub(super) fn limit(&self) -> ResourceUsage {
        self.limit
    }

    /// Replaces `allocation` with `requested`. On an error it is unchanged.
    pub(super) fn change(
        &mut self,
        allocation: &mut Allocation,
        requested: Allocation,
    ) -> Result<(), LimitExceeded> {
        self.release(allocation);
        let allowed = self.check(allocation, &requested);
        if allowed.is_ok() {
            *allocation = requested;
        }
        self.apply(allocation, usize::saturating_add);
        allowed
    }

    pub(super) fn release(&mut self, allocation: &Allocation) {
        self.apply(allocation, usize::saturating_sub);
    }

    #[inline]
    fn apply(&mut self, allocation: &Allocation, operation: impl Fn(usize, usize) -> usize) {
        self.used.combine(allocation.usage, &operation);
        for quota_key in allocation.quota_keys().iter().flatten() {
            self.quota_usage[quota_key.index].combine(allocation.usage, &operation);
        }
    }

    /// Whether `requested` fits. `previous` must already be subtracted from the totals.
    fn check(&self, previous: &Allocation, requested: &Allocation) -> Result<(), LimitExceeded> {
        if let (None, Some(RouteQuota { route, max_messages: Some(limit), .. })) =
            (previous.route_quota, requested.route_quota)
            && self.quota_usage[route.index].requests >= limit
        {
            return Err(LimitExceeded::Messages);
        }

        if !self.fits(previous, requested, |usage| usage.requests, REQUEST_THRESHOLD_FACTOR) {
            return Err(LimitExceeded::Requests);
        }
        let bytes_fit = self.fits(previous, requested, |usage| usage.bytes, BYTE_THRESHOLD_FACTOR)
            && self.fits(previous, requested, |usage| usage.buffered, BYTE_THRESHOLD_FACTOR);
        bytes_fit.ok_or(LimitExceeded::Bytes)
    }

    /// Whether one resource of `requested` is within the process's limit and each of its quotas' thresholds.
    #[inline]
    fn fits(
        &self,
        previous: &Allocation,
        requested: &Allocation,
        amount_of: impl Fn(&ResourceUsage) -> usize,
        factor: usize,
    ) -> bool {
        let previous_amount = amount_of(&previous.usage);
        let amount = amount_of(&requested.usage);
        if amount == 0 {
            return true;
        }
        let mut available = amount_of(&self.limit).saturating_sub(amount_of(&self.used));
        let mut fits = amount <= available.max(previous_amount);
        for (key, previous_key) in requested.quota_keys().iter().zip(&previous.quota_keys()) {
            let Some(shared_key) = key.filter(|key| key.has_siblings) else { continue };
            let in_use = amount_of(&self.quota_usage[shared_key.index]);
            available = available.saturating_mul(factor).saturating_sub(in_use) / (factor + 1);
            // A quota's first request is always admitted, and an amount that was granted is never revoked.
            let granted = if previous_key == key { previous_amount } else { 0 };
            fits &= in_use == 0 || amount <= available.max(granted);
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL_REQUEST: ResourceUsage = ResourceUsage { requests: 1, bytes: 10, buffered: 0 };

    fn new_budget() -> Budget {
        Budget::new(ResourceUsage { requests: 1000, bytes: 1_000_000, buffered: 0 })
    }

    fn add_account(budget: &mut Budget, name: &str, has_siblings: bool) -> QuotaKey {
        budget.quota_key(QuotaName::Account(name.into()), has_siblings)
    }

    fn add_sinks(budget: &mut Budget, name: &str, has_siblings: bool) -> QuotaKey {
        budget.quota_key(QuotaName::Sinks([name.into()].into()), has_siblings)
    }

    fn add_route(budget: &mut Budget, sinks: QuotaKey, name: &str, has_siblings: bool) -> RouteQuota {
        RouteQuota {
            sinks,
            route: budget.quota_key(QuotaName::Route(name.into()), has_siblings),
            max_messages: None,
        }
    }

    /// A route that shares its sink with no other.
    fn add_isolated_route(budget: &mut Budget, name: &str, has_other_sinks: bool) -> RouteQuota {
        let sinks = add_sinks(budget, name, has_other_sinks);
        add_route(budget, sinks, name, false)
    }

    /// Takes requests as the pipeline does, until one is refused.
    fn acquire_until_refused(
        budget: &mut Budget,
        account: QuotaKey,
        route_quota: RouteQuota,
        usage: ResourceUsage,
    ) -> usize {
        let mut take = || {
            let mut allocation = Allocation::empty(account, None);
            let granted = budget
                .change(&mut allocation, Allocation { account, path: None, route_quota: None, usage })
                .and_then(|()| {
                    budget.change(
                        &mut allocation,
                        Allocation { account, path: None, route_quota: Some(route_quota), usage },
                    )
                });
            granted.inspect_err(|_| budget.release(&allocation)).ok()
        };
        std::iter::from_fn(&mut take).count()
    }

    #[test]
    fn the_only_route_may_use_the_whole_budget() {
        let mut budget = new_budget();
        let account = add_account(&mut budget, "a", false);
        let only = add_isolated_route(&mut budget, "s", false);
        assert_eq!(acquire_until_refused(&mut budget, account, only, SMALL_REQUEST), 1000);
    }

    #[test]
    fn a_stalled_route_leaves_a_quarter_of_the_requests_and_a_third_of_the_bytes() {
        for (usage, expected_count) in
            [(SMALL_REQUEST, 750), (ResourceUsage { bytes: 10_000, ..SMALL_REQUEST }, 66)]
        {
            let mut budget = new_budget();
            let account = add_account(&mut budget, "a", false);
            let stalled = add_isolated_route(&mut budget, "s", true);
            assert_eq!(acquire_until_refused(&mut budget, account, stalled, usage), expected_count);
        }
    }

    #[test]
    fn two_hundred_routes_behind_one_dead_sink_count_as_one() {
        let mut budget = new_budget();
        let account = add_account(&mut budget, "a", false);
        let dead_sink = add_sinks(&mut budget, "dead", true);
        for index in 0..200 {
            let stalled = add_route(&mut budget, dead_sink, &index.to_string(), true);
            acquire_until_refused(&mut budget, account, stalled, SMALL_REQUEST);
        }
        let healthy = add_isolated_route(&mut budget, "alive", true);
        assert!(acquire_until_refused(&mut budget, account, healthy, SMALL_REQUEST) >= 180);
    }

    #[test]
    fn a_stalled_route_leaves_capacity_for_its_own_account_and_for_others() {
        let mut budget = new_budget();
        let own = add_account(&mut budget, "a", true);
        let other = add_account(&mut budget, "b", true);
        let stalled = add_isolated_route(&mut budget, "stalled", true);
        let sibling = add_isolated_route(&mut budget, "sibling", true);
        let foreign = add_isolated_route(&mut budget, "foreign", true);
        assert!(acquire_until_refused(&mut budget, own, stalled, SMALL_REQUEST) > 500);
        assert!(acquire_until_refused(&mut budget, own, sibling, SMALL_REQUEST) > 100);
        assert!(acquire_until_refused(&mut budget, other, foreign, SMALL_REQUEST) > 100);
    }

    #[test]
    fn a_message_limit_is_exact() {
        let mut budget = new_budget();
        let account = add_account(&mut budget, "a", false);
        let limited = RouteQuota { max_messages: Some(7), ..add_isolated_route(&mut budget, "s", false) };
        assert_eq!(acquire_until_refused(&mut budget, account, limited, SMALL_REQUEST), 7);
    }
}
