//! What a token's holder may make a sandbox of. Nothing in its request may lead to the host's files, its
//! logins or its addresses.

use std::{collections::BTreeMap, path::PathBuf};

use turnpoint_engine::{Origin, Recipe, registry_of};
use turnpoint_gateway::Rules;
use turnpoint_model::Spec;
use turnpoint_proto::v1;

use super::Access;
use crate::{Result, api::DEFAULT_PIDS};

pub struct Offers {
    /// Root trees that anyone may ask for as images of these names.
    pub trees: BTreeMap<String, String>,
    /// Those that tenants may pull from.
    pub registries: Vec<String>,
}

impl Offers {
    /// `no_logins` is a path at which there is no file.
    pub(crate) fn blueprint(
        &self,
        access: &Access,
        mut request: v1::CreateRequest,
        no_logins: PathBuf,
    ) -> Result<(Recipe, Spec)> {
        let offered = self.trees.get(&request.image).filter(|_| request.rootfs.is_empty());
        if let Some(token) = &access.token {
            self.confine(access, &request, offered.is_some())?;
            let (quota, limits) = (token.quota, request.limits.get_or_insert_default());
            limits.cpus = limits.cpus.or(quota.cpus);
            limits.memory_bytes = limits.memory_bytes.or(quota.memory_bytes);
            limits.disk_bytes = limits.disk_bytes.or(quota.disk_bytes);
            limits.pids = limits.pids.or(quota.pids.map(|most| most.min(DEFAULT_PIDS)));
        }
        if let Some(tree) = offered {
            (request.rootfs, request.image) = (tree.clone(), String::new());
        }
        let (mut recipe, spec) = crate::api::blueprint(request)?;
        if let (Origin::Image { logins, .. }, Some(_)) = (&mut recipe.origin, &access.token) {
            *logins = Some(no_logins);
        }
        Ok((recipe, Spec { made_by: access.token_id(), ..spec }))
    }

    fn confine(
        &self,
        access: &Access,
        request: &v1::CreateRequest,
        is_offered: bool,
    ) -> Result<()> {
        let v1::CreateRequest { rootfs, image, docker_config, copies, mounts, network, .. } =
            request;
        let names_no_path =
            rootfs.is_empty() && docker_config.is_empty() && copies.is_empty() && mounts.is_empty();
        access.only_if(
            names_no_path && request.berth.is_empty() && !image.starts_with('/'),
            "name a path of the host's; give an image, and upload files",
        )?;
        let is_listed = registry_of(image).is_some_and(|it| self.registries.contains(&it));
        let (trees, registries) = (Vec::from_iter(self.trees.keys()), &self.registries);
        access.only_if(
            is_offered || is_listed,
            &format!("use that image; there are {trees:?}, and those at {registries:?}"),
        )?;
        let Some(network) = network else { return Ok(()) };
        let has_address =
            Rules::new(true, &network.allow, &[]).is_ok_and(|it| it.allow_an_address());
        access.only_if(!has_address, "allow an address, only a name")?;
        let is_picked = |it: &v1::Port| it.host_address.is_empty() && it.host_port == 0;
        access.only_if(network.ports.iter().all(is_picked), "choose the host's address or port")
    }
}
