//! What the plugin does before it mounts anything.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use foreread_csi::api::identity_client::IdentityClient;
use foreread_csi::api::node_client::NodeClient;
use foreread_csi::api::volume_capability::{AccessType, BlockVolume, MountVolume};
use foreread_csi::api::{self, NodePublishVolumeRequest};
use foreread_tests::{PATIENCE, Site, run};
use prost::Message;
use tonic::Code;

use crate::kubelet::{Plugin, command, target, volume};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn connect(plugin: &Plugin) -> UnixStream {
    let mut socket = UnixStream::connect(&plugin.socket).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
        .write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, 0, 0, &[])[..]].concat())
        .unwrap();
    socket
}

fn read_message(socket: &mut UnixStream) -> Vec<u8> {
    loop {
        let mut head = [0; 9];
        socket.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        socket.read_exact(&mut payload).unwrap();
        assert_ne!(head[3], RESET);
        if head[3] == DATA {
            return payload.split_off(5);
        }
    }
}

/// No client of tonic's can send such a request.
#[test]
fn it_registers_with_a_kubelet_that_sends_a_path_as_the_authority() {
    let site = Site::local();
    let plugin = Plugin::start(&site);
    let (mut socket, mut encoder) = (connect(&plugin), loona_hpack::Encoder::new());
    let headers = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/pluginregistration.Registration/GetInfo"),
        (":authority", "%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fforeread.sock"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
    ];
    // The second request's headers refer to the first's.
    for stream in [1, 3] {
        let block = encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
        socket.write_all(&frame(HEADERS, END_HEADERS, stream, &block)).unwrap();
        socket.write_all(&frame(DATA, END_STREAM, stream, &[0; 5])).unwrap();
        let info = api::PluginInfo::decode(&read_message(&mut socket)[..]).unwrap();
        assert_eq!((&*info.r#type, &*info.name), ("CSIPlugin", "foreread"));
        assert_eq!(info.supported_versions, ["1.0.0"]);
    }
}

#[test]
fn it_names_itself_and_its_node_even_after_damaged_requests() {
    let site = Site::local();
    let plugin = Plugin::start(&site);
    let huge_table = [0x3f, 0xff, 0xff, 0x7f];
    for damaged in [&[0xff; 40][..], &huge_table, &[0x40, 0x7f], &[0x82; 5000]] {
        let mut socket = connect(&plugin);
        socket.write_all(&frame(HEADERS, END_HEADERS, 1, damaged)).unwrap();
        socket.read_to_end(&mut Vec::new()).expect("the plugin hangs up");
    }
    let info =
        plugin.call(async |to| IdentityClient::new(to).get_plugin_info(api::GetPluginInfoRequest {}).await);
    assert_eq!(info.unwrap().name, "foreread");
    plugin.call(async |to| IdentityClient::new(to).probe(api::ProbeRequest {}).await).unwrap();
    let node = plugin.call(async |to| NodeClient::new(to).node_get_info(api::NodeGetInfoRequest {}).await);
    assert_eq!(node.unwrap().node_id, "node-1");
}

#[test]
fn the_socket_is_private_has_one_owner_and_goes_with_it() {
    let site = Site::local();
    let plugin = Plugin::start(&site);
    let socket = plugin.socket.clone();
    let refusal = || String::from_utf8(run(&mut command(&site)).stderr).unwrap();
    assert!(refusal().contains("another plugin answers there"));
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(plugin.terminate().success());
    assert!(!socket.exists());
    fs::write(&socket, "mine").unwrap();
    assert!(refusal().contains("choose another --socket"));
    assert_eq!(fs::read(&socket).unwrap(), b"mine");
}

#[test]
fn a_bad_request_is_refused_and_leaves_nothing() {
    let site = Site::local();
    let (plugin, target) = (Plugin::start(&site), target(&site, "a"));
    let with = |change: &dyn Fn(&mut NodePublishVolumeRequest)| {
        let mut request = volume("/nas/data", &target);
        change(&mut request);
        request
    };
    let of_type = |kind: AccessType| {
        with(&|it| it.volume_capability.as_mut().unwrap().access_type = Some(kind.clone()))
    };
    let attribute =
        |name: &str, value: &str| with(&|it| drop(it.volume_context.insert(name.into(), value.into())));
    let cases = [
        (volume("/nas/data2", &target), Code::PermissionDenied, "[\"/nas/data\"]"),
        (volume("/nas/data/../data2", &target), Code::InvalidArgument, "without `..`"),
        (volume("/nas/data", "relative".as_ref()), Code::InvalidArgument, "target_path"),
        (attribute("csi.storage.k8s.io/pod.namespace", "speech"), Code::PermissionDenied, "not allowed"),
        (attribute("readonly", "true"), Code::InvalidArgument, "unknown attribute \"readonly\""),
        (with(&|it| it.volume_context.clear()), Code::InvalidArgument, "volumeAttributes.path"),
        (with(&|it| it.volume_id.clear()), Code::InvalidArgument, "volume_id"),
        (with(&|it| it.volume_capability = None), Code::InvalidArgument, "file system"),
        (of_type(AccessType::Block(BlockVolume {})), Code::InvalidArgument, "file system"),
        (
            of_type(AccessType::Mount(MountVolume { mount_flags: vec!["suid".into()] })),
            Code::InvalidArgument,
            "options",
        ),
        // The pod must not get the empty directory on which the mount will lie.
        (volume("/nas/data", &target), Code::Unavailable, "nothing is mounted"),
    ];
    for (request, code, words) in cases {
        let refusal = plugin.publish(request).unwrap_err();
        assert!(refusal.code() == code && refusal.message().contains(words), "{refusal}");
        assert!(!target.exists());
    }
}
