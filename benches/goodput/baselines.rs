//! The documented policies of other clients, re-implemented. None ever gives up or times out, and
//! all let a live read go to the front of their queues, which is kinder than the originals.

use dataverse_emulator::Emulator;
use http::{HeaderValue, Request};
use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    time::Duration,
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};
use tower::ServiceExt;

type Reply = http::Response<http_body_util::Full<bytes::Bytes>>;

const WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) enum Rules {
    /// Microsoft's ServiceClient: one identity, pinned to one server.
    Sdk { in_flight: usize },
    /// DataversePool's default: round robin chosen before queueing, and pauses capped at 80 s.
    Pool,
    /// DataversePool's advice for bulk work: 960 s of client-side time per identity and window.
    Recipe,
    /// Power Platform Developer Suite: one semaphore, and the least loaded identity.
    Ppds { per_identity: usize },
}

pub(crate) struct Baseline {
    rules: Rules,
    emulator: Emulator,
    members: Vec<Member>,
    shared: Slots,
    turn: Cell<usize>,
}

struct Member {
    token: HeaderValue,
    slots: Slots,
    in_flight: Cell<usize>,
    paused_until: Cell<Instant>,
    /// When each recent call ended, and how long it took.
    recent: RefCell<VecDeque<(Instant, Duration)>>,
    spent: Cell<Duration>,
}

impl Baseline {
    pub(crate) fn new(rules: Rules, emulator: &Emulator, tokens: Vec<HeaderValue>) -> Self {
        let (shared, each) = match rules {
            Rules::Sdk { in_flight } => (in_flight, 0),
            Rules::Pool => (0, 8),
            Rules::Recipe => (0, 4),
            Rules::Ppds { per_identity } => (per_identity * tokens.len(), 0),
        };
        let member = |token| Member {
            token,
            slots: Slots::new(each),
            in_flight: Cell::new(0),
            paused_until: Cell::new(Instant::now()),
            recent: RefCell::default(),
            spent: Cell::default(),
        };
        let used = if let Rules::Sdk { .. } = rules { 1 } else { tokens.len() };
        let members = tokens.into_iter().take(used).map(member).collect();
        Self {
            rules,
            emulator: emulator.clone(),
            members,
            shared: Slots::new(shared),
            turn: Cell::new(0),
        }
    }

    /// Returns whether the call succeeded.
    pub(crate) async fn call(&self, request: Request<String>, is_live: bool) -> bool {
        self.send(request, is_live).await.status().is_success()
    }

    pub(crate) async fn send(&self, request: Request<String>, is_live: bool) -> Reply {
        match self.rules {
            Rules::Sdk { .. } => self.shared.with(is_live, self.sdk(request)).await,
            Rules::Ppds { .. } => self.shared.with(is_live, self.ppds(request)).await,
            Rules::Pool | Rules::Recipe => self.pool(request, is_live).await,
        }
    }

    async fn sdk(&self, mut request: Request<String>) -> Reply {
        request.headers_mut().insert("cookie", HeaderValue::from_static("ARRAffinity=0"));
        self.ppds(request).await
    }

    async fn ppds(&self, request: Request<String>) -> Reply {
        loop {
            let Some(member) = self.unpaused().min_by_key(|member| member.in_flight.get()) else {
                self.first_pause_end().await;
                continue;
            };
            match self.attempt(member, &request).await {
                Ok(reply) => return reply,
                Err(retry_after) => member.pause(retry_after),
            }
        }
    }

    async fn pool(&self, request: Request<String>, is_live: bool) -> Reply {
        let mut is_first = true;
        loop {
            while !is_first && self.unpaused().next().is_none() {
                self.first_pause_end().await;
            }
            let mut choices: Vec<_> = self.unpaused().collect();
            if choices.is_empty() {
                choices.extend(&self.members);
            }
            let member = choices[self.turn.replace(self.turn.get() + 1) % choices.len()];
            let attempt = async {
                if let Rules::Recipe = self.rules {
                    member.wait_for_budget().await;
                }
                self.attempt(member, &request).await
            };
            match member.slots.with(is_live, attempt).await {
                Ok(reply) => return reply,
                Err(retry_after) if matches!(self.rules, Rules::Recipe) => {
                    member.pause(retry_after)
                }
                Err(retry_after) => member.pause(retry_after.min(Duration::from_secs(80))),
            }
            is_first = false;
        }
    }

    fn unpaused(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.paused_until.get() <= Instant::now())
    }

    async fn first_pause_end(&self) {
        sleep_until(self.members.iter().map(|member| member.paused_until.get()).min().unwrap())
            .await;
    }

    /// Returns the reply, or else the `Retry-After` of its 429.
    async fn attempt(&self, member: &Member, request: &Request<String>) -> Result<Reply, Duration> {
        let mut request = request.clone();
        request.headers_mut().insert("authorization", member.token.clone());
        let started = Instant::now();
        member.in_flight.update(|calls| calls + 1);
        let response = self.emulator.clone().oneshot(request).await.unwrap();
        member.in_flight.update(|calls| calls - 1);
        if let Some(retry_after) = response.headers().get("retry-after") {
            return Err(Duration::from_secs(retry_after.to_str().unwrap().parse().unwrap()));
        }
        member.recent.borrow_mut().push_back((Instant::now(), started.elapsed()));
        member.spent.update(|spent| spent + started.elapsed());
        Ok(response)
    }
}

impl Member {
    fn pause(&self, length: Duration) {
        self.paused_until.update(|until| until.max(Instant::now() + length));
    }

    async fn wait_for_budget(&self) {
        loop {
            let oldest = self.recent.borrow().front().copied();
            match oldest {
                _ if self.paused_until.get() > Instant::now() => {
                    sleep_until(self.paused_until.get()).await
                }
                Some((ended, took)) if ended + WINDOW <= Instant::now() => {
                    self.recent.borrow_mut().pop_front();
                    self.spent.update(|spent| spent - took);
                }
                Some((ended, _)) if self.spent.get() >= Duration::from_secs(960) => {
                    sleep_until(ended + WINDOW).await
                }
                _ => return,
            }
        }
    }
}

/// A semaphore with a way to the front of its queue.
struct Slots {
    free: Cell<usize>,
    live: RefCell<VecDeque<oneshot::Sender<()>>>,
    others: RefCell<VecDeque<oneshot::Sender<()>>>,
}

impl Slots {
    fn new(slots: usize) -> Self {
        Self { free: Cell::new(slots), live: RefCell::default(), others: RefCell::default() }
    }

    async fn with<T>(&self, is_live: bool, work: impl Future<Output = T>) -> T {
        match self.free.get() {
            0 => {
                let (turn, my_turn) = oneshot::channel();
                (if is_live { &self.live } else { &self.others }).borrow_mut().push_back(turn);
                my_turn.await.unwrap();
            }
            free => self.free.set(free - 1),
        }
        let result = work.await;
        match self.live.borrow_mut().pop_front().or_else(|| self.others.borrow_mut().pop_front()) {
            Some(next) => next.send(()).unwrap(),
            None => self.free.update(|free| free + 1),
        }
        result
    }
}
