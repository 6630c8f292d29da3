//! A page of metrics in Prometheus's text format, as kvgate writes it.

/// Each series by its name and labels, with its value.
pub(crate) struct Series(Vec<(String, f64)>);

impl Series {
    pub(crate) fn parse(page: &str) -> Self {
        let lines = page.lines().filter(|line| !line.starts_with('#'));
        let series = lines.filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            Some((series.to_owned(), value.parse().ok()?))
        });
        Self(series.collect())
    }

    /// What counters have added since `earlier`. After a restart, that is all that they hold.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let before: std::collections::HashMap<_, _> =
            earlier.0.iter().map(|(it, value)| (it, *value)).collect();
        let added = self.0.iter().map(|(series, value)| {
            (series.clone(), value - before.get(series).filter(|&old| old <= value).unwrap_or(&0.0))
        });
        Self(added.collect())
    }

    fn of(&self, metric: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter_map(move |(series, value)| {
            let labels = series.strip_prefix(metric)?;
            (labels.is_empty() || labels.starts_with('{')).then_some((labels, *value))
        })
    }

    pub(crate) fn sum(&self, metric: &str) -> f64 {
        self.of(metric).fold(0.0, |sum, (_, value)| sum + value)
    }

    /// The sums above zero for each value of `label`, largest first.
    pub(crate) fn by(&self, metric: &str, label: &str) -> Vec<(&str, f64)> {
        let (mut sums, opening) = (Vec::<(&str, f64)>::new(), format!("{label}=\""));
        for (labels, value) in self.of(metric).filter(|&(_, value)| value > 0.0) {
            let Some((name, _)) = labels.split_once(&opening).and_then(|it| it.1.split_once('"'))
            else {
                continue;
            };
            match sums.iter_mut().find(|(known, _)| *known == name) {
                Some((_, sum)) => *sum += value,
                None => sums.push((name, value)),
            }
        }
        sums.sort_by(|a, b| b.1.total_cmp(&a.1));
        sums
    }

    /// Estimated from a histogram's buckets, as Prometheus does.
    pub(crate) fn quantile(&self, histogram: &str, share: f64) -> Option<f64> {
        let bound = |labels: &str| labels.split('"').nth(1)?.parse::<f64>().ok();
        let (name, rank) =
            (format!("{histogram}_bucket"), share * self.sum(&format!("{histogram}_count")));
        let mut below = (0.0, 0.0);
        for (bound, count) in
            self.of(&name).filter_map(|(labels, count)| Some((bound(labels)?, count)))
        {
            if count >= rank && count > 0.0 {
                let within = (bound - below.0) * (rank - below.1) / (count - below.1);
                return Some(below.0 + if bound.is_finite() { within } else { 0.0 });
            }
            below = (bound, count);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page([small, all]: [u32; 2]) -> Series {
        Series::parse(&format!(
            "# HELP t 1\nt_bucket{{le=\"1\"}} {small}\nt_bucket{{le=\"3\"}} {all}\nt_bucket{{le=\"+Inf\"}} {all}\n\
             t_count {all}\nn{{a=\"x\",b=\"y\"}} {small}\nn{{a=\"z\",b=\"y\"}} {all}\nn_more 9\n"
        ))
    }

    #[test]
    fn a_window_has_its_own_sums_and_quantiles() {
        let window = page([12, 20]).since(&page([10, 10]));
        assert_eq!((window.sum("n"), window.by("n", "b")), (12.0, vec![("y", 12.0)]));
        assert_eq!([0.1, 0.6].map(|share| window.quantile("t", share)), [Some(0.5), Some(2.0)]);
        assert_eq!(page([1, 1]).since(&page([1, 1])).quantile("t", 0.5), None);
        assert_eq!(page([1, 2]).since(&page([7, 9])).sum("n"), 3.0);
    }
}
