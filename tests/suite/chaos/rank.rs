//! One rank's part in a plan. It checks every result, and says whom it blames and whom it goes on with.

use std::thread::{self, JoinHandle};

use anyccl::{AbortHandle, Buf, BufMut, Communicator, Io, Operation, Result, Transfer, Worker};

use super::plan::{Action, Fault, Plan};
use crate::support::firewall;
use crate::support::process_state::Resources;
use crate::support::processes::{self, Signal, connect, say};
use crate::support::scenario::{Placement, Scenario};

/// This rank's communicator at one level of the plan.
enum Handle {
    Blocking(Box<dyn Communicator>),
    Queued(Worker),
}

impl Handle {
    fn call<T: Send + 'static>(
        &mut self,
        body: impl FnOnce(&mut dyn Communicator) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Blocking(comm) => body(&mut **comm),
            Self::Queued(worker) => {
                Ok(worker.submit(None, |comm, value| body(comm).map(|made| *value = Some(made))).wait()?.unwrap())
            }
        }
    }

    fn ring(&mut self, count: usize) -> Result<()> {
        let (rank, size) = self.call(|comm| Ok((comm.rank(), comm.size())))?;
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let words = |from: usize| (0..count).map(|index| (index * 8 + from) as u32).collect::<Vec<_>>();
        let mut got = vec![0; count];
        match self {
            Self::Blocking(comm) => {
                comm.batch(&mut [
                    Transfer::recv(BufMut::new(&mut got), previous),
                    Transfer::send(Buf::new(&words(rank)), next),
                ])?;
            }
            Self::Queued(worker) => {
                let (incoming, barrier, outgoing) =
                    (worker.recv(got, previous, 7), worker.barrier(), worker.send(words(rank), next, 7));
                got = incoming.wait()?;
                outgoing.wait()?;
                barrier.wait()?;
            }
        }
        assert!(got == words(previous), "a wrong message was returned as a success");
        Ok(())
    }
}

fn nft(command: &str) {
    assert!(std::process::Command::new("nft").arg(command).status().unwrap().success());
}

fn inject_fault(plan: &Plan, handle: AbortHandle, processes: Vec<u32>) -> JoinHandle<()> {
    let &Plan { fault, delay, step, .. } = plan;
    // The outage starts on this thread, since the program could otherwise finish before `nft` has started.
    if let Fault::Outage(direction, verdict, _) = fault {
        nft(&firewall::cut(direction, verdict));
    }
    thread::spawn(move || match fault {
        Fault::Outage(.., length) => {
            length.into_iter().for_each(|length| (thread::sleep(length), nft(firewall::HEAL)).1)
        }
        Fault::Kill => processes::signal_self_after(delay, Signal::KILL),
        Fault::Stop => processes::signal_self_after(delay, Signal::STOP),
        Fault::Mismatch => {}
        Fault::Abort => (thread::sleep(delay), handle.abort()).1,
        #[cfg(not(target_os = "linux"))]
        Fault::BreakLink(_) => unreachable!("{step} {processes:?}"),
        #[cfg(target_os = "linux")]
        Fault::BreakLink(link_fault) => {
            thread::sleep(delay);
            let links = crate::support::links::all();
            let mut candidates = links.iter().cycle().skip(step).take(links.len());
            let (link, far_end) = candidates.find_map(|link| Some((link, link.far_end(&processes)?))).unwrap();
            say(format_args!("cut {far_end}"));
            link.apply(link_fault);
        }
    })
}

fn disagreeing(scenario: Scenario) -> Scenario {
    match scenario.operation.name().ends_with("_v") {
        true => Scenario { operation: Operation::AllReduce, ..scenario },
        false => Scenario { count: scenario.count + 1, ..scenario },
    }
}

fn run_steps(plan: &Plan, levels: &mut Vec<Handle>, rank: usize, injector: &mut Option<JoinHandle<()>>) -> Result<()> {
    let ranks = plan.ranks;
    let processes = levels[0].call(move |comm| {
        let mut all = vec![0; ranks];
        comm.all_gather(Io::new(&[std::process::id()], &mut all)).map(|()| all)
    })?;
    for (index, step) in plan.steps.iter().enumerate() {
        let (level, has_fault) = (&mut levels[step.level], (rank, index) == (plan.victim, plan.step));
        if has_fault {
            *injector = Some(inject_fault(plan, level.call(|comm| Ok(comm.abort_handle()))?, processes.clone()));
        }
        match step.action.clone() {
            Action::Collective(scenario) => {
                let scenario =
                    if has_fault && plan.fault == Fault::Mismatch { disagreeing(scenario) } else { scenario };
                level.call(move |comm| scenario.try_check(None, comm, false))?;
            }
            Action::Ring(count) => level.ring(count)?,
            Action::Split { colors, on_worker } => {
                let child = level.call(move |comm| comm.split(Some(colors[rank]), -(rank as i64)))?.unwrap();
                levels.push(if on_worker { Handle::Queued(Worker::new(child)?) } else { Handle::Blocking(child) });
            }
        }
    }
    injector.take().map(JoinHandle::join).transpose().unwrap();
    levels.iter_mut().rev().try_for_each(|level| level.call(|comm| comm.barrier()))
}

/// Shrinks until a checked collective succeeds, and returns who is left.
fn recover(plan: &Plan, mut comm: Box<dyn Communicator>) -> Result<Vec<usize>> {
    let delay = plan.delay * 4;
    let mut killer = (plan.second_victim == Some(comm.rank()))
        .then(|| thread::spawn(move || processes::signal_self_after(delay, Signal::KILL)));
    loop {
        comm = comm.shrink(&[])?;
        killer.take().map(JoinHandle::join);
        match Scenario::new(Operation::AllReduce, 1000, Placement::Apart, 0).try_check(None, &mut *comm, false) {
            Ok(()) => return Ok((0..comm.size()).map(|rank| comm.group().job_rank(rank).unwrap()).collect()),
            Err(error) => say(format_args!("blames {:?} {:?} {error}", error.job_peer(), error.kind())),
        }
    }
}

pub fn run(plan: &Plan) {
    let (before, comm, mut injector) = (Resources::now(), connect(), None);
    let (rank, mut levels) = (comm.rank(), vec![Handle::Blocking(comm)]);
    let outcome = run_steps(plan, &mut levels, rank, &mut injector);
    injector.map(JoinHandle::join).transpose().unwrap();
    let Some(Handle::Blocking(job)) = levels.into_iter().next() else { unreachable!() };
    match outcome {
        Ok(()) => drop(job),
        Err(error) => {
            say(format_args!("blames {:?} {:?} {error}", error.job_peer(), error.kind()));
            match recover(plan, job) {
                Ok(members) => say(format_args!("goes on with {members:?}")),
                Err(error) => say(format_args!("gives up: {error}")),
            }
        }
    }
    before.assert_restored();
    say("ends");
}
