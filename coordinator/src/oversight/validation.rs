//! Runs a sandbox's validations on throw-away copies of its checkpoints, off its agents' path.
//!
//! A copy has the files and no processes, no network, and only read access to shared folders. So nothing
//! that the agent has started is done twice.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use turnpoint_model::{Evidence, Name, PartName, SavedState, Subject, TurnNumber, excerpt};
use turnpoint_wire::{
    ByteBuf,
    init::{Command, Program},
    shim::{JobOptions, Reply, Request},
};

use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox, to_the_end};

/// Of the end of its output.
const NOTED_BYTES: usize = 1000;
/// Beyond a script's own time limit.
const GRACE: Duration = Duration::from_secs(60);

impl Coordinator {
    /// A head that is replaced while another is validated is passed over.
    pub(super) async fn validate_each_head(self: Arc<Self>, sandbox: Arc<Sandbox>, run: Arc<Run>) {
        loop {
            let head = run.board.borrow().head;
            self.validate(&sandbox, head).await;
            tokio::select! {
                biased;
                _ = run.stopped() => return,
                () = run.wait_for(|board| board.head != head) => {}
            }
        }
    }

    /// One that cannot be run gives no evidence, so the checkpoint is not used.
    pub(crate) async fn validate(self: &Arc<Self>, sandbox: &Arc<Sandbox>, turn: TurnNumber) {
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let validated = to_the_end(async move {
            let _alone = sandbox.minutes.validating.lock().await;
            for (kind, script) in &sandbox.spec.authority.validations {
                if let Err(error) =
                    sandbox.tenancy.outlast(|| this.validate_as(&sandbox, turn, kind, script)).await
                {
                    tracing::warn!(sandbox = %sandbox.name, %turn, %kind, %error, "a validation did not run");
                }
            }
            Ok(())
        });
        let _ = validated.await;
    }

    async fn validate_as(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        turn: TurnNumber,
        kind: &Name,
        script: &str,
    ) -> Result<()> {
        let manifest = self.checkpoint_of(sandbox, turn).await?;
        let (state, subject) =
            (SavedState::of_files(manifest.state.snapshot), Subject::both_of(&manifest)[0]);
        if sandbox.minutes.known.borrow().deciding(kind, &[subject]).is_some() {
            return Ok(());
        }
        if manifest.state.image.is_some_and(|it| it.unflushed) {
            return Err(Error::Refused(
                "some of its files may be only in its guest's memory".into(),
            ));
        }
        let (_slot, mut plan) = (self.validation_slots.acquire().await, sandbox.new_plan());
        (plan.spec.network, plan.spec.limits.disk_bytes) = (None, None);
        plan.spec.shares.iter_mut().for_each(|share| share.read_only = true);
        let (id, lending) = (plan.instance, sandbox.lending.read().await);
        self.bring_some(
            &sandbox.key,
            &sandbox.spec,
            vec![PartName::Files(state.snapshot)],
            (None, None),
        )
        .await?;
        let copy =
            self.engine(move |engine| engine.runtimes.of(&plan).launch(&plan, &state)).await?;
        drop(lending);

        let (defaults, timeout_ms) =
            (sandbox.spec.defaults.clone(), sandbox.spec.authority.validation_timeout_ms);
        let spec = Command {
            user: defaults.user,
            base_environment: defaults.environment,
            base_directory: defaults.directory,
            ..Command::new(Program::Argv(["/bin/sh", "-c", script].map(ByteBuf::from).into()))
        };
        let options = JobOptions { timeout_ms: Some(timeout_ms), ..JobOptions::default() };
        let ran = async {
            let mut replies = copy
                .shim()
                .request(&Request::Start { command: 1, spec: spec.into(), options })
                .await?;
            let mut said = Vec::new();
            loop {
                match replies.next().await? {
                    Reply::Admitted => {}
                    Reply::Output { data, .. } => said.extend(data),
                    Reply::Exit(exit) => return Ok((exit.code, said)),
                    other => return Err(turnpoint_engine::Error::unexpected(&other)),
                }
                said.drain(..said.len().saturating_sub(NOTED_BYTES));
            }
        };
        let ran = timeout(Duration::from_millis(timeout_ms) + GRACE, ran).await;
        self.discard(id).await;
        let (code, said) =
            ran.map_err(|_| Error::Failed("its copy stopped answering".into()))??;
        let note = format!("exit {code}: {}", excerpt(said.trim_ascii(), NOTED_BYTES));
        let (kind, passed, references) = (kind.clone(), code == 0, Default::default());
        let evidence =
            Evidence { kind, passed, turn, subject, references, expires_unix_ms: None, note };
        self.give_evidence(sandbox, evidence).await.map(drop)
    }
}
