//! A guard's settings, checked and with the `UNHANG_` variables read, before anything is started.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::limits::{Limits, is_on};
use super::options::Options;
use crate::lifeline::{NetworkOptions, SharedSecret};
use crate::os::signals;
use crate::rank::{self, Rank};
use crate::{Error, Result, env, text};

const SCOPE_LIMIT: usize = 200;

#[derive(Clone, Debug)]
pub struct Settings {
    pub limits: Limits,
    pub rank: Rank,
    pub network: NetworkOptions,
    pub directory: Option<PathBuf>,
    /// Bit N-1 stands for signal N.
    pub stop_signals: u64,
    pub report_path: Option<PathBuf>,
    pub scope: Option<String>,
}

/// Whether `UNHANG_DISABLE` has turned the guard into a pass-through.
pub fn is_disabled() -> Result<bool> {
    is_on("UNHANG_DISABLE")
}

impl Settings {
    /// An inner guard starts from the settings of the job that it joins.
    pub fn new(options: &Options, outer: Option<(Limits, Rank)>) -> Result<Self> {
        let limits = match &outer {
            Some((limits, _)) => limits.overridden(options),
            None => Limits::from_variables(options)?,
        };
        let rank = match options.rank.clone().or(outer.map(|(_, rank)| rank)) {
            Some(rank) => rank,
            None if options.connect_later => {
                rank::detect().or_else(|_| Rank::new(0, None, None))?
            }
            None => rank::detect()?,
        };
        let text = |argument: &Option<String>, name| {
            argument
                .clone()
                .filter(|text| !text.trim().is_empty())
                .or_else(|| env::variable(name))
        };
        let network = NetworkOptions {
            interfaces: interfaces(options.network_interface.clone()),
            ports: text(&options.ports, "UNHANG_PORTS")
                .map(|ports| parse_ports(&ports))
                .transpose()?,
            secret: env::variable("UNHANG_SECRET").map(|text| SharedSecret::new(&text)),
            fan_out: fan_out()?,
            unreachable: limits.unreachable,
        };
        Ok(Self {
            limits,
            rank,
            network,
            directory: path(&options.rendezvous_directory, "UNHANG_RENDEZVOUS")
                .filter(|_| !options.ignores_directory),
            stop_signals: stop_signals(&options.stop_signals)?,
            report_path: path(&options.report_path, "UNHANG_REPORT"),
            scope: options
                .scope
                .as_deref()
                .filter(|scope| !scope.is_empty())
                .map(|scope| text::one_line(&text::cut(scope.into(), SCOPE_LIMIT))),
        })
    }
}

/// Absolute, as the program may change its directory. Its bytes are kept, UTF-8 or not.
pub fn path(argument: &Option<PathBuf>, variable: &str) -> Option<PathBuf> {
    let from_variable = || {
        let (raw, text) = (std::env::var_os(variable)?, env::variable(variable)?);
        Some(if raw.to_str().is_some() {
            text.into()
        } else {
            raw.into()
        })
    };
    let path: PathBuf = argument
        .clone()
        .filter(|path| !path.as_os_str().is_empty())
        .or_else(from_variable)?;
    Some(std::path::absolute(&path).unwrap_or(path))
}

/// The names in the option, or else in `UNHANG_INTERFACE`.
pub fn interfaces(option: Option<String>) -> Vec<String> {
    let given = option.filter(|text| !text.trim().is_empty());
    let list = given.or_else(|| env::variable("UNHANG_INTERFACE"));
    words(&list.unwrap_or_default())
        .map(str::to_owned)
        .collect()
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ']).filter(|word| !word.is_empty())
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(Error::invalid(format!(
            "the ports (UNHANG_PORTS) are {text:?}; give a range such as 20000-20100"
        ))),
    }
}

fn fan_out() -> Result<u32> {
    let Some(text) = env::variable("UNHANG_FAN_OUT") else {
        return Ok(NetworkOptions::default().fan_out);
    };
    let number = text.parse().ok().filter(|number| (2..=64).contains(number));
    number.ok_or_else(|| {
        Error::invalid(format!(
            "UNHANG_FAN_OUT is {text:?}; give a number from 2 to 64"
        ))
    })
}

fn stop_signals(given: &[i32]) -> Result<u64> {
    const CURE: &str = "name signals that a program can catch, such as SIGTERM or SIGUSR1";
    if let Some(unfit) = given
        .iter()
        .find(|&&signal| !signals::can_request_stop(signal))
    {
        return Err(Error::invalid(format!("stop_signals has {unfit}; {CURE}")));
    }
    let list = env::variable("UNHANG_STOP_SIGNALS")
        .filter(|_| given.is_empty())
        .unwrap_or_default();
    let named = words(&list).map(|word| {
        let signal = signals::number(word).filter(|&signal| signals::can_request_stop(signal));
        signal.ok_or_else(|| Error::invalid(format!("UNHANG_STOP_SIGNALS has {word:?}; {CURE}")))
    });
    let mut all = given.iter().copied().map(Ok).chain(named);
    all.try_fold(0, |bits, signal| Ok(bits | 1 << (signal? - 1)))
}
