//! CSI's Node service.

use tonic::{Request, Response, Status};

use crate::api;
use crate::api::node_server::Node;
use crate::bind;
use crate::busy::Busy;
use crate::sources::Sources;
use crate::volume::{Volume, check_target};

pub struct NodeService {
    pub name: String,
    pub sources: Sources,
    pub busy: Busy,
}

impl NodeService {
    async fn publish(&self, request: api::NodePublishVolumeRequest) -> Result<(), Status> {
        let volume = Volume::check(request, &self.sources)?;
        let (path, target) = (volume.path.clone(), volume.target.clone());
        self.busy.run(target.clone(), move || bind::publish(&volume)).await?;
        tracing::info!("published {path:?} at {target:?}");
        Ok(())
    }

    async fn unpublish(&self, request: api::NodeUnpublishVolumeRequest) -> Result<(), Status> {
        let target = check_target(&request.volume_id, request.target_path)?;
        let point = target.clone();
        self.busy.run(target.clone(), move || bind::unpublish(&point)).await?;
        tracing::info!("unpublished {target:?}");
        Ok(())
    }
}

fn log(refusal: &Status) {
    tracing::warn!("{}", refusal.message());
}

#[tonic::async_trait]
impl Node for NodeService {
    async fn node_publish_volume(
        &self,
        request: Request<api::NodePublishVolumeRequest>,
    ) -> Result<Response<api::NodePublishVolumeResponse>, Status> {
        self.publish(request.into_inner()).await.inspect_err(log)?;
        Ok(Response::new(api::NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<api::NodeUnpublishVolumeRequest>,
    ) -> Result<Response<api::NodeUnpublishVolumeResponse>, Status> {
        self.unpublish(request.into_inner()).await.inspect_err(log)?;
        Ok(Response::new(api::NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<api::NodeGetCapabilitiesRequest>,
    ) -> Result<Response<api::NodeGetCapabilitiesResponse>, Status> {
        Ok(Response::new(api::NodeGetCapabilitiesResponse {}))
    }

    async fn node_get_info(
        &self,
        _: Request<api::NodeGetInfoRequest>,
    ) -> Result<Response<api::NodeGetInfoResponse>, Status> {
        Ok(Response::new(api::NodeGetInfoResponse { node_id: self.name.clone() }))
    }
}
