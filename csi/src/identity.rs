//! Says who the plugin is, both through CSI and to the kubelet's watcher of plugins. Answering the latter
//! spares the usual registrar container.

use tonic::{Request, Response, Status};

use crate::api::identity_server::Identity;
use crate::api::registration_server::Registration;
use crate::{DRIVER, api};

pub struct IdentityService;

#[tonic::async_trait]
impl Identity for IdentityService {
    async fn get_plugin_info(
        &self,
        _: Request<api::GetPluginInfoRequest>,
    ) -> Result<Response<api::GetPluginInfoResponse>, Status> {
        let vendor_version = env!("CARGO_PKG_VERSION").into();
        Ok(Response::new(api::GetPluginInfoResponse { name: DRIVER.into(), vendor_version }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<api::GetPluginCapabilitiesRequest>,
    ) -> Result<Response<api::GetPluginCapabilitiesResponse>, Status> {
        Ok(Response::new(api::GetPluginCapabilitiesResponse {}))
    }

    async fn probe(&self, _: Request<api::ProbeRequest>) -> Result<Response<api::ProbeResponse>, Status> {
        Ok(Response::new(api::ProbeResponse {}))
    }
}

#[tonic::async_trait]
impl Registration for IdentityService {
    async fn get_info(&self, _: Request<api::InfoRequest>) -> Result<Response<api::PluginInfo>, Status> {
        let supported_versions = vec!["1.0.0".into()];
        Ok(Response::new(api::PluginInfo {
            r#type: "CSIPlugin".into(),
            name: DRIVER.into(),
            supported_versions,
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<api::RegistrationStatus>,
    ) -> Result<Response<api::RegistrationStatusResponse>, Status> {
        let api::RegistrationStatus { plugin_registered, error } = request.into_inner();
        match plugin_registered {
            true => tracing::info!("the kubelet has registered the plugin"),
            false => tracing::warn!("the kubelet has refused the plugin, and will try again: {error:?}"),
        }
        Ok(Response::new(api::RegistrationStatusResponse {}))
    }
}
